#include "coordinator/job/members.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/spec/spec.h"
#include "common/text.h"
#include "coordinator/job/checkpoints.h"

namespace halfstep::coordinator {
namespace {

std::string NamesText(const std::vector<std::string>& names) {
  constexpr size_t kMaxNamesListed = 8;
  const size_t shown = std::min(names.size(), kMaxNamesListed);
  return fmt::format("{}{}", fmt::join(std::span(names).first(shown), ", "),
                     shown < names.size() ? fmt::format(" and {} more", names.size() - shown) : "");
}

// The place in which a worker says that it got its replica. None if there can be no such place.
std::optional<ParallelRank> PlaceOf(const worker::v1::RejoinInfo& kept, const v1::JobSpec& spec) {
  const int dp_size = kept.size() / StagesOf(spec);
  if (kept.rank() < 0 || kept.rank() >= kept.size() || kept.size() > kMaxWorkers ||
      kept.size() % StagesOf(spec) != 0)
    return std::nullopt;
  if (kept.shards().empty()) return ParallelRank::Of(spec, kept.rank(), kept.size());
  const auto [lowest, highest] = std::ranges::minmax(kept.shards());
  if (kept.shards_size() != dp_size || lowest < 0 || highest >= dp_size) return std::nullopt;
  return ParallelRank::Of(spec, kept.rank(), kept.size(), highest + 1,
                          kept.shards(kept.rank() % dp_size));
}

void NoteLostShard(Transaction& tx, const std::string& name, int part) {
  const JobParts& job = tx.job;
  v1::Event event;
  v1::LostShardEvent& lost = *event.mutable_lost_shard();
  lost.set_step(job.step());
  lost.set_worker(name);
  lost.set_shard(part);
  lost.set_copies_left(
      static_cast<int32_t>(std::ranges::count_if(job.members(), [&](const Member& member) {
        return job.IsCurrent(member) && member.parallel.part() == part;
      })));
  tx.Note(std::move(event));
}

// Takes a worker's record that is ahead of the stored one, and restores its last verdict's lines.
void AdoptRecord(Transaction& tx, const worker::v1::ProgressRecord& record) {
  tx.job.progress.Adopt(record);
  tx.MarkProgress(record.written());
  if (record.events().empty()) return;
  const int64_t attempt = record.events(0).attempt().attempt();
  const int64_t known = tx.job.history.progress().attempt();
  if (attempt <= known || attempt != record.state().attempt()) return;
  if (attempt > known + 1) {
    tx.Warn(fmt::format(
        "attempts {} to {} stand, but their lines were not on disk when the coordinator stopped",
        known + 1, attempt - 1));
  }
  for (const v1::Event& line : record.events()) {
    if (&line == &record.events(0) || line.has_statistics() || line.has_spike() ||
        line.has_spike_outcome() || line.has_miscalculation())
      tx.Note(line);
  }
}

// Sends the last update again, to the members that still hold its gradient.
void ResendUpdate(Transaction& tx) {
  const worker::v1::ProgressRecord& record = tx.job.progress.record();
  if (record.update().verdict() != v1::VERDICT_APPLY) return;
  for (const WorkerId id : tx.job.membership.CatchUp(tx.job.progress.weights())) {
    worker::v1::Directive directive;
    *directive.mutable_decision() = record.update();
    *directive.mutable_progress_record() = record;
    tx.Direct({id}, std::move(directive));
  }
}

std::vector<WorkerId> OnStall(Transaction& tx, absl::Duration idle) {
  JobParts& job = tx.job;
  const std::string time = FormatSeconds(absl::ToDoubleSeconds(idle));
  std::vector<std::string> names;
  if (job.barrier.state() != Barrier::State::kCollecting) {
    const PendingCheckpoint* pending = job.checkpointer.pending();
    if (pending == nullptr || pending->writers.empty()) return {};
    for (const auto& [id, name] : pending->writers) names.push_back(name);
    OnCheckpointEnded(tx, Error(StatusCode::kDeadlineExceeded, "{} wrote nothing for {}",
                                NamesText(names), time));
    return {};
  }
  std::vector<WorkerId> stragglers;
  for (int rank = 0; rank < job.membership.ranks(); ++rank) {
    const Member& member = job.members()[rank];
    if (job.barrier.HasReported(rank) || job.watchdog.IsWaiting(member.id)) continue;
    stragglers.push_back(member.id);
    names.push_back(member.name);
  }
  tx.Warn(
      fmt::format("no progress for {} (workers.stall_seconds); {}", time,
                  names.empty() ? "the workers are all waiting for each other, so check the network"
                                : "waiting for " + NamesText(names)),
      v1::WARNING_KIND_STALL);
  // On GPUs a rank cannot tell waiting from working. A new generation frees those that only wait.
  if (job.watchdog.CountStall() && std::ssize(stragglers) == job.membership.ranks())
    stragglers.clear();
  if (stragglers.empty()) tx.EndGeneration();
  return stragglers;
}

}  // namespace

void AddMembers(Transaction& tx, std::vector<Member> workers) {
  for (Member& worker : workers)
    tx.job.membership.Add(std::move(worker), tx.job.spec(), tx.job.progress.weights());
}

bool Readmit(Transaction& tx, Member member, const worker::v1::RejoinInfo& kept) {
  JobParts& job = tx.job;
  const worker::v1::ProgressRecord& theirs = kept.progress_record();
  if (job.lifecycle.stopped() || !job.progress.IsGenuine(theirs, job.membership.generation()))
    return false;
  if (IsSplit(job.spec())) {
    const std::optional<ParallelRank> place = PlaceOf(kept, job.spec());
    if (!place) return false;
    member.parallel = *place;
  }
  // Only an earlier coordinator can have written a record that this one has not seen.
  const bool ahead =
      job.barrier.task().generation() == 0 &&
      WeightVersion::Of(theirs.written()) > WeightVersion::Of(job.progress.record().written());
  if (ahead) AdoptRecord(tx, theirs);
  // A load that its peers never got to compare is done again, which loses no step.
  const worker::v1::ProgressRecord& record = job.progress.record();
  const bool unverified_load =
      kept.size() > 1 && record.update().verdict() != v1::VERDICT_APPLY && !record.has_digest();
  if (!unverified_load) member.weights = WeightVersion::Of(theirs.update().task());
  if (kept.holds_gradient()) member.gradient = WeightVersion::Of(kept.task());
  const bool missed_update =
      record.update().verdict() == v1::VERDICT_APPLY && member.gradient == job.progress.weights();
  const bool useful = (job.IsCurrent(member) || missed_update) &&
                      std::ssize(job.members()) < job.spec().workers().max();
  if (!job.rejoin.OnConnected(member.name) && !ahead && !useful) return false;
  AddMembers(tx, {std::move(member)});
  ResendUpdate(tx);
  if (job.holds_state()) job.rejoin.Shorten();
  return true;
}

void LetGo(Transaction& tx, const std::vector<WorkerId>& workers) {
  for (const WorkerId worker : workers) tx.job.membership.MarkLeaving(worker);
}

void ReplaceStragglers(Transaction& tx, int64_t newcomers) {
  JobParts& job = tx.job;
  for (const Member& member : job.members()) {
    if (member.leaving || !job.paces.stragglers().contains(member.id) || newcomers-- <= 0) continue;
    v1::Event event;
    event.mutable_straggler()->set_step(job.step());
    event.mutable_straggler()->set_worker(member.name);
    event.mutable_straggler()->set_slowdown(job.paces.SlowdownOf(member.id));
    event.mutable_straggler()->set_action("replaced");
    tx.Note(std::move(event));
    job.membership.MarkLeaving(member.id);
  }
}

std::vector<WorkerId> FindDispensable(const JobParts& job,
                                      absl::FunctionRef<bool(WorkerId)> is_silent,
                                      absl::FunctionRef<bool(WorkerId)> is_heard) {
  // The first attempt of a generation may compile the model, which can starve a whole machine.
  if (!job.barrier.collects_passes() || !job.watchdog.has_stepped()) return {};
  std::set<int> live_parts;
  for (const Member& member : job.ranks()) {
    // The workers of a frozen machine fall silent up to a heartbeat apart. If the first went alone,
    // the others would hold up the next generation, to which the short wait does not apply.
    if (!is_heard(member.id) && !is_silent(member.id)) return {};
    if (is_heard(member.id)) live_parts.insert(member.parallel.part());
  }
  std::vector<WorkerId> dispensable;
  for (const Member& member : job.ranks()) {
    if (is_silent(member.id) && live_parts.contains(member.parallel.part()) &&
        !job.watchdog.PausesOften(member.name))
      dispensable.push_back(member.id);
  }
  return dispensable;
}

void TurnAway(Transaction& tx, int rank, const Status& why) {
  const Member member = tx.job.members()[rank];
  tx.Warn(fmt::format("worker {} cannot join: {}", member.name, Message(why)));
  tx.job.membership.MarkUnfit(member.id);
  tx.Release({member.id});
}

void ReleaseLeavers(Transaction& tx, const JobFacts& facts) {
  std::vector<WorkerId> leavers;
  for (const Member& member : tx.job.members()) {
    if (member.leaving && (HoldersMayLeave(facts) || !tx.job.IsCurrent(member)) &&
        !tx.job.checkpointer.AwaitsWriter(member.id))
      leavers.push_back(member.id);
  }
  tx.Release(leavers);
}

void OnMemberLost(Transaction& tx, WorkerId worker, const std::string& name, const Status& why) {
  JobParts& job = tx.job;
  const bool held_state = job.holds_state();
  const auto member = std::ranges::find(job.members(), worker, &Member::id);
  const bool held_weights = member != job.members().end() && job.IsCurrent(*member);
  const int part = held_weights ? member->parallel.part() : 0;
  tx.RemoveMember(worker);
  // Its gradients are in the weights that the others go on with.
  const int64_t compared = job.consistency.compared_step();
  const bool unchecked = held_weights && job.holds_state() && job.step() > compared;
  tx.Warn(
      fmt::format("lost worker {}{}{}", name, why.ok() ? "" : ": " + Message(why),
                  unchecked
                      ? fmt::format("; its weights were last compared with the others' at step {}",
                                    compared)
                      : ""),
      v1::WARNING_KIND_LOST_WORKER);
  if (held_weights && job.spec().workers().shard_optimizer()) NoteLostShard(tx, name, part);
  if (job.checkpointer.AwaitsWriter(worker)) AbandonCheckpoint(tx);
  // The worker may have lost no more than its stream.
  if (held_state && !job.holds_state() && job.step() > job.checkpoints.saved_step()) {
    if (IsSplit(job.spec()))
      job.restorer.ExplainRollback(
          fmt::format("worker {} had the only copy of its part of the state", name));
    job.rejoin.Await(name, kRedialGrace);
  }
}

void OnMemberFrozen(Transaction& tx, const std::string& name, absl::Duration silence) {
  tx.job.watchdog.CountPause(name);
  v1::Event event;
  event.mutable_frozen_worker()->set_step(tx.job.step());
  event.mutable_frozen_worker()->set_worker(name);
  event.mutable_frozen_worker()->set_seconds(absl::ToDoubleSeconds(silence));
  tx.Note(std::move(event));
}

std::vector<WorkerId> PassTime(Transaction& tx, absl::Duration elapsed) {
  JobParts& job = tx.job;
  job.rejoin.OnTick(elapsed);
  job.membership.OnTick();
  job.checkpointer.OnTick(elapsed);
  if (const auto& absent = job.rejoin.absent(); !absent.empty())
    job.lifecycle.Explain(
        fmt::format("waiting for {} to come back", NamesText({absent.begin(), absent.end()})));
  const std::optional<absl::Duration> idle =
      job.watchdog.OnTick(elapsed, job.spec().workers().stall_seconds());
  return idle ? OnStall(tx, *idle) : std::vector<WorkerId>();
}

}  // namespace halfstep::coordinator
