// What a Job makes of the end of each kind of task. Attempts are in job_attempts.cc.

#include <algorithm>
#include <cmath>

#include "common/spec/fault_text.h"
#include "common/spec/spec.h"
#include "common/text.h"
#include "coordinator/job/digest_vote.h"
#include "coordinator/job/job.h"
#include "coordinator/training/advice.h"

namespace halfstep::coordinator {
namespace {

v1::Event DescribeDivergence(const DigestVote& agreement, Reports reports,
                             const std::vector<Crew::Member>& members, int64_t step) {
  constexpr size_t kMaxListed = 16;
  v1::Event event;
  v1::DivergenceEvent& divergence = *event.mutable_divergence();
  divergence.set_step(step);
  divergence.set_repaired(agreement.repairable);
  if (reports[agreement.divergent.front()].state_damaged()) divergence.set_self_checked(true);
  if (agreement.digest && members.front().role.parts() == 1)
    divergence.set_digest(fmt::format("{:016x}", *agreement.digest));
  for (const int rank :
       std::span(agreement.divergent).first(std::min(agreement.divergent.size(), kMaxListed))) {
    v1::OddReplica& replica = *divergence.add_replicas();
    replica.set_rank(rank);
    replica.set_worker(members[rank].name);
    replica.set_digest(fmt::format("{:016x}", reports[rank].has_digest()
                                                  ? reports[rank].digest()
                                                  : reports[rank].update_checksum()));
  }
  return event;
}

}  // namespace

void Job::OnMessage(Context& context, WorkerId from, worker::v1::ConnectRequest message) {
  if (message.has_rendezvous()) return crew_.Relay(context, from, message.rendezvous());
  if (message.has_heartbeat()) {
    if (view().state() == v1::JOB_STATE_STARTING && !message.heartbeat().note().empty())
      ExplainWait(Abridge(Printable(message.heartbeat().note()), 300));
    return crew_.OnHeartbeat(from, message.heartbeat());
  }
  if (message.has_written() && draft_) {
    draft_->OnReport(from, message.written());
    if (draft_->writers().empty()) Advance(context);
  }
  if (!message.has_report()) return;
  WarnOfSlowPaths(context, message.report());
  const std::optional<Crew::Outcome> outcome =
      crew_.OnReport(context.now, from, std::move(*message.mutable_report()));
  if (!outcome) return;
  OnOutcome(context, *outcome);
  Advance(context);
}

void Job::WarnOfSlowPaths(Context& context, const worker::v1::Report& report) {
  constexpr size_t kMaxSlowPaths = 8;
  for (const std::string& what : report.slow_paths()) {
    if (slow_paths_.size() < kMaxSlowPaths &&
        slow_paths_.insert(Abridge(Printable(what), 1500)).second)
      Warn(context, what, v1::WARNING_KIND_SLOW_PATH);
  }
}

void Job::OnOutcome(Context& context, const Crew::Outcome& outcome) {
  const worker::v1::Plan& plan = outcome.plan;
  if (!CheckUpdates(context, outcome)) return;
  if (plan.has_snapshot()) {
    if (!CheckReplicas(context, outcome) || !draft_) return;
    for (int rank = 0; rank < std::ssize(outcome.reports); ++rank)
      draft_->OnReport(members()[rank].id, outcome.reports[rank]);
    draft_->stage = PendingCheckpoint::Stage::kWriting;
  } else if (plan.has_export_()) {
    if (!CheckReplicas(context, outcome)) return;
    if (!outcome.error.ok()) return OnExportEnded(context, outcome.error);
    CommitExport(context, outcome.reports.front().saved());
  } else if (!outcome.error.ok()) {
    OnTaskFailed(context, outcome);
  } else if (plan.has_form()) {
    if (CheckData(context, outcome) && CheckReplicas(context, outcome)) OnFormed(context, outcome);
  } else if (plan.has_train()) {
    OnTrained(context, outcome);
  } else if (plan.evaluate().training_samples() > 0) {
    OnWeightsChecked(context, outcome);
  } else if (plan.has_evaluate()) {
    v1::Event event;
    *event.mutable_validation() =
        training_->Validate(outcome.reports, plan.evaluate().average_size());
    if (!std::isfinite(Note(context, std::move(event)).validation().loss()))
      Warn(context, "the validation loss is not finite");
    Mark(context, plan.id());
  } else if (plan.has_sample()) {
    OnSampled(context, outcome);
  } else {
    CheckReplicas(context, outcome);
  }
}

void Job::OnTaskFailed(Context& context, const Crew::Outcome& outcome) {
  const Status& error = outcome.error;
  if (absl::IsDataLoss(error) && outcome.plan.form().has_checkpoint()) {
    ledger_.MarkDamaged(step(), error);
    ForgetReplicas(context);
  } else if (absl::IsUnavailable(error)) {
    Warn(context, Message(error));
  } else if (outcome.copies_from_peers && !crew_.IsCurrent(members()[outcome.error_rank])) {
    TurnAway(context, outcome.error_rank, error);
  } else if (const std::optional<int> rank = RankToShed(outcome)) {
    TurnAway(context, *rank, error);
  } else if (outcome.plan.has_evaluate() && absl::IsResourceExhausted(error)) {
    OnEvaluationShortOfMemory(context, outcome);
  } else if (outcome.plan.has_sample() && absl::IsResourceExhausted(error)) {
    Warn(context, fmt::format("no sample at step {}: {}", step(), Message(error)));
    training_->SkipSample();
    Mark(context, outcome.plan.id());
  } else {
    End(context, v1::JOB_STATE_FAILED, error);
  }
}

void Job::OnEvaluationShortOfMemory(Context& context, const Crew::Outcome& outcome) {
  // Translation starts with batches of its own choosing, so even micro-batches of 1 get a second
  // try.
  if (evaluation_limit_ == 1) {
    return End(context, v1::JOB_STATE_FAILED,
               Error(outcome.error.code(), "validation does not fit: {}; {}",
                     Message(outcome.error), AboutMemory(spec())));
  }
  evaluation_limit_ = (outcome.plan.evaluate().micro_size() + 1) / 2;
  generations_without_a_step_ = 0;
  Warn(context, fmt::format("validation takes {} at a time from here on, to save memory",
                            Count(*evaluation_limit_, "sample")));
}

std::optional<int> Job::RankToShed(const Crew::Outcome& outcome) const {
  if (!outcome.plan.has_form() || !absl::IsResourceExhausted(outcome.error) || !crew_.holds_state())
    return std::nullopt;
  for (int rank = crew_.generation_size(); rank-- > 0;) {
    if (!crew_.IsCurrent(members()[rank])) return rank;
  }
  if (IsSplit(spec()) || crew_.generation_size() == 1) return std::nullopt;
  return outcome.error_rank;
}

bool Job::CheckData(Context& context, const Crew::Outcome& outcome) {
  for (int rank = 0; rank < std::ssize(outcome.reports); ++rank) {
    const worker::v1::Formed& formed = outcome.reports[rank].formed();
    std::vector<std::string> notes;
    Status status = formed.sequence_length() > 0 && formed.sequence_length() <= kLongestSequence
                        ? training_->UseData(formed, notes)
                        : absl::InternalError("a worker reported no sequence length");
    for (const std::string& note : notes) Warn(context, note, v1::WARNING_KIND_INPUT);
    if (status.ok()) continue;
    if (outcome.copies_from_peers && !crew_.IsCurrent(members()[rank])) {
      TurnAway(context, rank, status);
    } else {
      End(context, v1::JOB_STATE_FAILED, status);
    }
    return false;
  }
  return true;
}

bool Job::CheckReplicas(Context& context, const Crew::Outcome& outcome) {
  std::vector<bool> originals(outcome.reports.size());
  for (size_t rank = 0; rank < originals.size(); ++rank)
    originals[rank] = crew_.IsCurrent(members()[rank]);
  std::vector<uint64_t> later_digests;
  const DigestVote agreement = CompareParts(
      outcome.reports, originals, members().front().role.parts(), progress_record_, later_digests);
  suspects_replicas_ = false;
  const bool equal = agreement.divergent.empty();
  const std::string text =
      equal ? ""
            : DivergenceText(
                  Note(context, DescribeDivergence(agreement, outcome.reports, members(), step()))
                      .divergence());
  if (equal || agreement.repairable) {
    if (agreement.digest) progress_record_.set_digest(*agreement.digest);
    progress_record_.mutable_later_digests()->Assign(later_digests.begin(), later_digests.end());
    crew_.SetCurrent(agreement.stale);
    compared_step_ = step();
    Mark(context, outcome.plan.id());
    return equal;
  }
  OnDiverged(context, text);
  return false;
}

bool Job::CheckUpdates(Context& context, const Crew::Outcome& outcome) {
  const DigestVote agreement = CompareUpdates(outcome.reports, members().front().role.parts());
  if (agreement.divergent.empty()) {
    if (std::ranges::all_of(outcome.reports, &worker::v1::Report::has_update_checksum))
      compared_step_ = step();
    return true;
  }
  const v1::Event& event =
      Note(context, DescribeDivergence(agreement, outcome.reports, members(), step()));
  OnDiverged(context, DivergenceText(event.divergence()));
  return false;
}

// The odd replica's gradients are in every other by now.
void Job::OnDiverged(Context& context, const std::string& text) {
  store::v1::Setbacks& setbacks = *record_.mutable_setbacks();
  setbacks.set_divergences(setbacks.divergences() + 1);
  rollback_reason_ = text;
  ForgetReplicas(context);
  if (setbacks.divergences() > kMaxDivergences) {
    End(context, v1::JOB_STATE_FAILED,
        Error(StatusCode::kAborted,
              "{}, even after {} rollbacks; keep a faulty device out with `halfstep workers "
              "--cordon NAME`, and give all workers one build and one kind of processor",
              text, kMaxDivergences));
  }
}

void Job::FitSpec(Reports reports) {
  const worker::v1::Formed& formed = reports.front().formed();
  const int64_t workers = std::ssize(reports);
  v1::BatchSpec& batch = *job().mutable_spec()->mutable_batch();
  const int32_t before = batch.has_micro_size() ? batch.micro_size() : batch.size();
  if (!batch.has_micro_size()) record_.set_chooses_micro_size(true);
  if (record_.chooses_micro_size() && !SumsExactly(spec()) &&
      CeilDiv(batch.size(), before) < SharesOfBatch(spec(), workers))
    batch.clear_micro_size();
  FinishSpec(formed.sequence_length(), workers, formed.tokens_per_pass(), *job().mutable_spec(),
             formed.sample_tokens());
  batch.set_micro_size(std::min(batch.micro_size(), before));
  for (const worker::v1::Report& report : reports) {
    const int32_t fitting = report.formed().fitting_micro_size();
    if (fitting > 0 && record_.chooses_micro_size() && !SumsExactly(spec()))
      batch.set_micro_size(std::min(batch.micro_size(), fitting));
  }
}

void Job::OnFormed(Context& context, const Crew::Outcome& outcome) {
  const worker::v1::Formed& formed = outcome.reports.front().formed();
  if (!record_.setbacks().has_earliest_step() && !record_.has_ending()) {
    if (const Status space = CheckSpace(context, formed); !space.ok())
      return End(context, v1::JOB_STATE_FAILED, space);
    record_.mutable_setbacks()->set_earliest_step(step());
    constexpr int kMaxNotes = 20;
    for (int i = 0; i < std::min(kMaxNotes, formed.notes_size()); ++i)
      Warn(context, formed.notes(i), v1::WARNING_KIND_INPUT);
    if (training_->complete() && !record_.setbacks().tentative()) {
      Warn(context,
           fmt::format("no step was left after step {}, so nothing was trained and the weights are "
                       "as they were; raise {}, or start again with --from-step 0",
                       step(),
                       training_->out_of_patience() ? "validate.patience"
                       : spec().has_epochs()        ? "epochs"
                                                    : "steps"));
    }
  }
  guessing_loss_ = formed.guessing_loss();
  FitSpec(outcome.reports);
  training_->ForgetRanks();
  // Only now is it certain that there is something good to go on from.
  for (const auto& [damaged, why] : ledger_.TakeDamaged()) {
    Warn(context, fmt::format("set the checkpoint at step {} aside: {}", damaged, Message(why)));
    context.effects.emplace_back(
        Retire{folder().checkpoint(damaged), folder().damaged(damaged), true});
  }
  const std::string reason = std::exchange(rollback_reason_, "");
  if (view().progress().step() > step()) {
    v1::Event event;
    event.mutable_rollback()->set_step(step());
    event.mutable_rollback()->set_from_step(view().progress().step());
    if (!reason.empty()) event.mutable_rollback()->set_reason(reason);
    Note(context, std::move(event));
  }
  job().mutable_progress()->set_parameters(formed.parameters());
  job().mutable_progress()->clear_trained_parameters();
  if (formed.frozen_parameters() > 0)
    job().mutable_progress()->set_trained_parameters(formed.parameters() -
                                                     formed.frozen_parameters());
  job().mutable_progress()->set_total_steps(training_->total_steps());
  v1::Event event;
  event.mutable_generation()->set_generation(record_.generation());
  event.mutable_generation()->set_step(step());
  event.mutable_generation()->set_workers(static_cast<int32_t>(outcome.reports.size()));
  Note(context, std::move(event));
  record_.clear_fallback();
  record_.mutable_setbacks()->set_tentative(false);
  SetState(context, v1::JOB_STATE_RUNNING);
  if (record_.setbacks().retiring()) ReadFolder(context);
}

void Job::OnSampled(Context& context, const Crew::Outcome& outcome) {
  v1::Event event;
  *event.mutable_sample() = training_->Sample(outcome.reports);
  if (const std::string& failure = outcome.reports.front().generated().failure(); failure.empty()) {
    Note(context, std::move(event));
  } else {
    Warn(context, fmt::format("no sample at step {}: {}", step(), failure));
  }
  Mark(context, outcome.plan.id());
}

}  // namespace halfstep::coordinator
