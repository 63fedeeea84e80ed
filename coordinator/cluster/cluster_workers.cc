// The Cluster's workers: who is there, who is alive, and who works for whom.

#include <algorithm>

#include "common/spec/protocol.h"
#include "common/text.h"
#include "coordinator/cluster/cluster.h"

namespace halfstep::coordinator {
namespace {

constexpr size_t kMaxLabelBytes = 200;
constexpr int kHeartbeatsPerTimeout = 10;

v1::Worker CleanCopy(const v1::Worker& given) {
  const auto label = [](const std::string& text) {
    return Abridge(Printable(text), kMaxLabelBytes);
  };
  v1::Worker info;
  info.set_name(label(given.name()));
  info.set_device_kind(label(given.device_kind()));
  info.set_device(label(given.device()));
  info.set_device_reason(label(given.device_reason()));
  info.set_version(label(given.version()));
  if (!given.device_id().empty()) info.set_device_id(label(given.device_id()));
  if (!given.node().empty()) info.set_node(label(given.node()));
  return info;
}

bool Covers(const v1::Worker& cordon, const v1::Worker& worker) {
  return cordon.name() == worker.name() ||
         (cordon.has_device_id() && cordon.device_id() == worker.device_id());
}

}  // namespace

v1::ListWorkersResponse Cluster::ListWorkers() const {
  v1::ListWorkersResponse response;
  std::set<std::string> absent;
  for (const v1::Worker& cordon : cordons_.workers()) absent.insert(cordon.name());
  for (const auto& [id, worker] : workers_) {
    v1::Worker& info = *response.add_workers() = worker.info;
    if (worker.job != nullptr) info.set_job_id(worker.job->view().id());
    if (probes_.Holds(id)) info.set_job_id("probe");
    absent.erase(info.name());
  }
  response.mutable_absent_cordoned()->Assign(absent.begin(), absent.end());
  return response;
}

// Cordons.

bool Cluster::IsCordoned(const v1::Worker& info) const {
  return std::ranges::any_of(cordons_.workers(),
                             [&](const v1::Worker& cordon) { return Covers(cordon, info); });
}

StatusOr<v1::CordonWorkerResponse> Cluster::Cordon(Context& context,
                                                   const v1::CordonWorkerRequest& request) {
  v1::Worker target;
  target.set_name(request.worker());
  const auto named = std::ranges::find(workers_, request.worker(),
                                       [](const auto& entry) { return entry.second.info.name(); });
  if (named != workers_.end() && named->second.info.has_device_id())
    target.set_device_id(named->second.info.device_id());
  if (named == workers_.end() && !IsCordoned(target)) {
    return Error(StatusCode::kNotFound, "no worker is named \"{}\"; `halfstep workers` shows them",
                 request.worker());
  }
  auto& cordons = *cordons_.mutable_workers();
  if (request.lift()) {
    cordons.erase(std::remove_if(cordons.begin(), cordons.end(),
                                 [&](const v1::Worker& cordon) { return Covers(cordon, target); }),
                  cordons.end());
  } else if (!IsCordoned(target)) {
    if (cordons.size() >= kMaxWorkers)
      return Error(StatusCode::kResourceExhausted, "{} workers are cordoned, which is the limit",
                   kMaxWorkers);
    *cordons.Add() = target;
  }
  context.effects.emplace_back(SaveCordons{cordons_});
  for (auto& [id, worker] : workers_) {
    if (IsCordoned(worker.info) == worker.info.cordoned()) continue;
    request.lift() ? worker.info.clear_cordoned() : worker.info.set_cordoned(true);
    if (Job* job = worker.job; job != nullptr && !request.lift()) {
      job->Cordon(context, id, worker.info.name());
      Reclaim(*job);
    }
  }
  Schedule(context);
  return v1::CordonWorkerResponse();
}

// Coming and going.

Status Cluster::OnWorkerJoined(Context& context, WorkerId id, const worker::v1::Hello& hello,
                               const std::string& host) {
  if (hello.protocol_version() != kProtocolVersion) {
    return Error(
        StatusCode::kFailedPrecondition,
        "the worker speaks protocol {}, and the coordinator {}; run the same release on both",
        hello.protocol_version(), kProtocolVersion);
  }
  if (std::ssize(workers_) >= kMaxWorkers) {
    return Error(StatusCode::kResourceExhausted, "{} workers are connected, which is the limit",
                 kMaxWorkers);
  }
  Worker& worker = workers_[id] = {CleanCopy(hello.worker())};
  if (IsCordoned(worker.info)) worker.info.set_cordoned(true);
  Send welcome{.to = {id}};
  welcome.message.mutable_welcome()->set_observed_host(host);
  welcome.message.mutable_welcome()->set_heartbeat_seconds(
      absl::ToDoubleSeconds(timeouts_.heartbeat / kHeartbeatsPerTimeout));
  context.effects.emplace_back(std::move(welcome));
  if (hello.has_rejoin_info()) TakeBack(context, id, hello.rejoin_info());
  for (const int64_t number : std::vector(live_.begin(), live_.end())) {
    if (Job& job = jobs_.at(number); job.awaits_workers() && worker.job != &job) {
      job.StopAwaiting(context, worker.info.name());
      Reclaim(job);
    }
  }
  Schedule(context);
  return OkStatus();
}

void Cluster::TakeBack(Context& context, WorkerId id, const worker::v1::RejoinInfo& rejoin_info) {
  Worker& worker = workers_.at(id);
  if (const auto number = by_id_.find(rejoin_info.task().job_id()); number != by_id_.end()) {
    Job& job = jobs_.at(number->second);
    const Crew::Member member{.id = id,
                              .name = worker.info.name(),
                              .node = worker.info.node(),
                              .leaving = worker.info.cordoned()};
    const bool same_kind =
        job.members().empty() ||
        workers_.at(job.members().front().id).info.device_kind() == worker.info.device_kind();
    if (same_kind && job.Readmit(context, member, rejoin_info)) {
      worker.job = &job;
      Reclaim(job);
      return;
    }
  }
  Send release{.to = {id}};
  release.message.mutable_directive()->set_release(rejoin_info.task().job_id());
  release.message.mutable_directive()->set_released_generation(rejoin_info.task().generation());
  context.effects.emplace_back(std::move(release));
}

void Cluster::OnWorkerMessage(Context& context, WorkerId id, worker::v1::ConnectRequest message) {
  const auto found = workers_.find(id);
  if (found == workers_.end()) return;
  Worker& worker = found->second;
  Job* job = worker.job;
  worker.silence = {};
  if (message.heartbeat().draining() && !worker.info.draining()) {
    worker.info.set_draining(true);
    if (job != nullptr) {
      job->LetGo(context, {id});
      Reclaim(*job);
    }
    Schedule(context);
  } else if (job != nullptr) {
    job->OnMessage(context, id, std::move(message));
    Settle(context, *job);
  } else if (probes_.Holds(id)) {
    probes_.OnMessage(context, id, message);
    if (!probes_.Holds(id)) Schedule(context);
  }
}

void Cluster::OnWorkerLost(Context& context, WorkerId id) {
  if (!workers_.contains(id)) return;
  Drop(context, id, OkStatus());
  Schedule(context);
}

void Cluster::Drop(Context& context, WorkerId id, const Status& why) {
  probes_.OnWorkerLost(context, id);
  const Worker lost = std::move(workers_.extract(id).mapped());
  if (lost.job == nullptr) return;
  lost.job->OnWorkerLost(context, id, lost.info.name(), why);
  Reclaim(*lost.job);
}

// Whatever it sends from now on is refused, and it can come back only through a new Hello.
void Cluster::Evict(Context& context, WorkerId id, const Status& why) {
  context.effects.emplace_back(Dismiss{id, why});
  Drop(context, id, why);
}

void Cluster::OnTick(Context& context) {
  const absl::Duration elapsed =
      std::clamp(context.now - std::exchange(last_tick_, context.now), absl::ZeroDuration(),
                 std::min(absl::Seconds(1), timeouts_.heartbeat / 2));
  std::vector<WorkerId> silent;
  for (auto& [id, worker] : workers_) {
    worker.silence += elapsed;
    if (worker.silence > timeouts_.heartbeat) silent.push_back(id);
  }
  for (const WorkerId id : silent) {
    Evict(context, id,
          Error(StatusCode::kUnavailable, "no heartbeat for {}",
                absl::FormatDuration(timeouts_.heartbeat)));
  }
  for (const int64_t number : std::vector(live_.begin(), live_.end())) {
    Job& job = jobs_.at(number);
    for (const WorkerId id : job.OnTick(context, elapsed))
      Evict(context, id, absl::DeadlineExceededError("it held up a task"));
    Reclaim(job);
  }
  Schedule(context);
}

// Sharing them out.

void Cluster::Settle(Context& context, Job& job) {
  if (Reclaim(job)) Schedule(context);
}

bool Cluster::Reclaim(Job& job) {
  const std::vector<WorkerId> released = job.TakeReleased();
  for (const WorkerId id : released) workers_.at(id).job = nullptr;
  return (job.ended() && live_.erase(job.record().number()) > 0) || !released.empty();
}

void Cluster::Schedule(Context& context) {
  std::vector<WorkerSlot> free;
  std::vector<WorkerId> drained;
  for (const auto& [id, worker] : workers_) {
    if (worker.job != nullptr || probes_.Holds(id)) continue;
    if (worker.info.draining()) drained.push_back(id);
    if (!worker.info.draining() && !worker.info.cordoned())
      free.push_back({id, worker.info.device_kind(), worker.info.node()});
  }
  for (const WorkerId id : drained) Evict(context, id, OkStatus());

  // Someone is waiting at a terminal for a probe, so those come first, and then the oldest job.
  const std::vector<int64_t> probes = probes_.Waiting();
  std::vector<Claim> claims;
  claims.reserve(probes.size() + live_.size());
  for (const int64_t number : probes) claims.push_back(ClaimOf(probes_.Wish(number)));
  std::vector<Job*> jobs;
  std::vector<WorkerSlot> coming;
  for (const int64_t number : live_) {
    Job& job = jobs_.at(number);
    if (job.stopped() || job.awaits_workers() || job.most_workers() == 0) continue;
    jobs.push_back(&job);
    claims.push_back(ClaimOf(job, coming));
  }
  Allot(claims, free, coming);
  for (size_t i = 0; i < probes.size(); ++i) Lend(context, probes[i], claims[i]);
  for (size_t i = 0; i < jobs.size(); ++i) Grant(context, *jobs[i], claims[probes.size() + i]);
}

Claim Cluster::ClaimOf(const v1::Probe& probe) const {
  if (!probe.has_doctor()) return {};
  const int64_t asked = probe.doctor().workers();
  return {.least = asked > 0 ? asked : std::clamp<int64_t>(std::ssize(workers_), 1, 2),
          .most = asked > 0 ? asked : kMaxWorkers};
}

void Cluster::Lend(Context& context, int64_t probe, const Claim& claim) {
  std::map<WorkerId, v1::Worker> lent;
  for (const WorkerId id : claim.gains) lent[id] = workers_.at(id).info;
  if (!lent.empty()) return probes_.Start(context, probe, lent);
  if (claim.promised) return;
  probes_.Refuse(probe, Error(StatusCode::kFailedPrecondition,
                              "{} of the {} {} free and able to do it; see `halfstep workers`",
                              claim.least == 1 ? "none" : fmt::format("fewer than {}", claim.least),
                              Count(std::ssize(workers_), "connected worker"),
                              claim.least == 1 ? "is" : "are"));
}

Claim Cluster::ClaimOf(const Job& job, std::vector<WorkerSlot>& coming) const {
  const v1::JobSpec& spec = job.view().spec();
  Claim claim{.least = std::min<int64_t>(spec.workers().min(), job.most_workers()),
              .most = job.most_workers(),
              .unfit = &job.unfit()};
  std::vector<WorkerSlot> newcomers;
  for (const Crew::Member& member : job.members()) {
    const v1::Worker& info = workers_.at(member.id).info;
    const WorkerSlot seat{member.id, info.device_kind(), info.node()};
    claim.kind = seat.kind;
    if (!member.leaving) {
      (job.crew().IsCurrent(member) ? claim.held : newcomers).push_back(seat);
    } else if (!info.draining() && !info.cordoned()) {
      coming.push_back(seat);
    }
  }
  PutLargestNodesFirst(claim.held);
  claim.held.insert(claim.held.end(), newcomers.begin(), newcomers.end());
  return claim;
}

void Cluster::Grant(Context& context, Job& job, const Claim& claim) {
  if (!claim.yields.empty()) job.LetGo(context, claim.yields);
  const int64_t needed = claim.least - std::ssize(claim.held);
  if (!claim.gains.empty() && !job.stopped()) {
    std::vector<Crew::Member> joining;
    for (const WorkerId id : claim.gains) {
      Worker& worker = workers_.at(id);
      worker.job = &job;
      joining.push_back({id, worker.info.name(), worker.info.node()});
    }
    job.AddWorkers(context, std::move(joining));
  } else if (needed > 0 && job.view().state() == v1::JOB_STATE_QUEUED) {
    job.ExplainWait(fmt::format(
        "waiting for {} (workers.min is {}); {} free of {} connected{}{}",
        Count(needed, claim.held.empty() ? "worker" : "more worker"),
        job.view().spec().workers().min(), claim.usable, workers_.size(),
        cordons_.workers().empty() ? "" : ", and some are cordoned (see `halfstep workers`)",
        claim.promised ? ", and other jobs are giving up the rest" : ""));
  }
  Reclaim(job);
}

}  // namespace halfstep::coordinator
