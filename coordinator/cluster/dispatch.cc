#include "coordinator/cluster/dispatch.h"

#include <algorithm>

#include "common/spec/engines.h"
#include "common/spec/spec.h"
#include "common/text.h"
#include "coordinator/cluster/scheduler.h"
#include "coordinator/job/members.h"

namespace halfstep::coordinator {
namespace {

WorkerSlot SlotOf(WorkerId id, const v1::Worker& worker) {
  return {id, worker.device_kind(), worker.node(), ScriptFolderOf(worker), worker.engine()};
}

// The engine to try for a job that leaves it open: the native one, unless only the other is there.
std::string_view FirstEngine(const WorkerRegistry& workers) {
  const auto is_connected = [&](std::string_view engine) {
    return std::ranges::any_of(workers.workers(), [&](const auto& entry) {
      return entry.second.engine() == engine && !entry.second.cordoned() &&
             !entry.second.draining();
    });
  };
  return !is_connected(kNativeEngine) && is_connected(kTransformersEngine) ? kTransformersEngine
                                                                           : kNativeEngine;
}

std::string_view EngineOf(const JobParts& job, const WorkerRegistry& workers) {
  if (!job.engine.is_open()) return job.engine.name();
  return job.members().empty() ? FirstEngine(workers)
                               : std::string_view(job.members().front().engine);
}

// Says which workers `request` is for, unless any of the usual ones would do.
std::string WhichWorkers(const Job& job, const Request& request) {
  if (request.script_folder)
    return fmt::format(" started from its script with HALFSTEP_JOB={}",
                       ShellWord(job.view().spec().name()));
  return request.engine == kTransformersEngine ? " started with --engine transformers" : "";
}

Request RequestOf(const v1::Probe& probe, const WorkerRegistry& workers) {
  // A script is tried out by a cluster of its own, in which it has the volume's root.
  if (probe.spec().has_script()) return {.script_folder = "."};
  if (!probe.has_doctor()) {
    const std::optional<EngineChoice> choice = EngineByKeys(probe.spec());
    if (!choice) return {.engine = FirstEngine(workers)};
    return {.engine = choice->engine == kNativeEngine ? kNativeEngine : kTransformersEngine};
  }
  const int64_t asked = probe.doctor().workers();
  const int64_t connected = std::ranges::count_if(
      workers.workers(), [](const auto& entry) { return entry.second.engine() == kNativeEngine; });
  return {.min = asked > 0 ? asked : std::clamp<int64_t>(connected, 1, 2),
          .max = asked > 0 ? asked : kMaxWorkers,
          .engine = kNativeEngine};
}

// Adds to `coming` the job's members that are leaving it, and will then be free.
Request RequestOf(const Job& job, const WorkerRegistry& workers, std::vector<WorkerSlot>& coming) {
  const JobParts& parts = job.parts();
  Request request{.min = std::min(parts.spec().workers().min(), job.MaxWorkers()),
                  .max = job.MaxWorkers(),
                  .unfit = &parts.membership.unfit(),
                  .slow = &parts.paces.stragglers(),
                  .script_folder = ScriptFolderOf(job.view()),
                  .engine = EngineOf(parts, workers)};
  std::vector<WorkerSlot> newcomers;
  for (const Member& member : parts.members()) {
    const v1::Worker& worker = workers.workers().at(member.id);
    const WorkerSlot slot = SlotOf(member.id, worker);
    request.kind = slot.kind;
    if (!member.leaving) {
      (parts.IsCurrent(member) ? request.held : newcomers).push_back(slot);
      // It asks for one more in the place of each straggler.
      if (request.slow->contains(member.id)) ++request.max;
    } else if (!worker.draining() && !worker.cordoned()) {
      coming.push_back(slot);
    }
  }
  PutLargestNodesFirst(request.held);
  request.held.insert(request.held.end(), newcomers.begin(), newcomers.end());
  return request;
}

void Lend(Context& context, int64_t probe, const Request& request, const WorkerRegistry& workers,
          ProbeRunner& probes) {
  std::map<WorkerId, v1::Worker> lent;
  for (const WorkerId id : request.gains) lent[id] = workers.workers().at(id);
  if (!lent.empty()) return probes.Start(context, probe, lent);
  if (request.promised) return;
  probes.Refuse(probe, Error(StatusCode::kFailedPrecondition,
                             "{} of the {} {} free and able to do it; see `halfstep workers`{}",
                             request.min == 1 ? "none" : fmt::format("fewer than {}", request.min),
                             Count(std::ssize(workers.workers()), "connected worker"),
                             request.min == 1 ? "is" : "are",
                             request.min > 1 ? ", or ask for fewer with --workers"
                             : request.engine == kTransformersEngine
                                 ? ", which must have one with --engine transformers"
                                 : ""));
}

void Grant(Context& context, Job& job, const Request& request, WorkerRegistry& workers) {
  if (!request.yields.empty())
    job.Handle(context, [&](Transaction& tx) { LetGo(tx, request.yields); });
  const int64_t needed = request.min - std::ssize(request.held);
  if (!request.gains.empty() && !job.parts().lifecycle.stopped()) {
    std::vector<Member> joining;
    for (const WorkerId id : request.gains) {
      workers.Assign(id, job.view().id());
      joining.push_back(MemberFor(id, workers.workers().at(id)));
    }
    job.Handle(context, [&](Transaction& tx) {
      ReplaceStragglers(tx, std::ssize(joining) - std::max<int64_t>(0, needed));
      AddMembers(tx, std::move(joining));
    });
  } else if (needed > 0 && job.view().state() == v1::JOB_STATE_QUEUED) {
    job.ExplainWait(fmt::format(
        "waiting for {}{} (workers.min is {}); {} free of {} connected{}{}",
        Count(needed, request.held.empty() ? "worker" : "more worker"), WhichWorkers(job, request),
        job.view().spec().workers().min(), request.usable, workers.workers().size(),
        workers.cordons().workers().empty() ? ""
                                            : ", and some are cordoned (see `halfstep workers`)",
        request.promised ? ", and other jobs are giving up the rest" : ""));
  }
}

}  // namespace

Member MemberFor(WorkerId id, const v1::Worker& worker) {
  // A native worker's description of a GPU begins with its number, as in "GPU 3: ".
  const std::string& device = worker.device();
  const size_t model = device.starts_with("GPU ") ? device.find(':') + 1 : 0;
  return {.id = id,
          .name = worker.name(),
          .node = worker.node(),
          .leaving = worker.cordoned(),
          .engine = worker.engine(),
          .build = device.substr(model) + worker.version()};
}

bool Reclaim(Job& job, JobTable& jobs, WorkerRegistry& workers) {
  const std::vector<WorkerId> released = job.TakeReleased();
  for (const WorkerId id : released) workers.Assign(id, "");
  return jobs.UpdateQueue(job) || !released.empty();
}

void Dispatch(Context& context, JobTable& jobs, WorkerRegistry& workers, ProbeRunner& probes) {
  std::vector<WorkerSlot> free;
  std::vector<WorkerId> drained;
  for (const auto& [id, worker] : workers.workers()) {
    if (!worker.job_id().empty() || probes.Holds(id)) continue;
    if (worker.draining()) drained.push_back(id);
    if (!worker.draining() && !worker.cordoned()) free.push_back(SlotOf(id, worker));
  }
  for (const WorkerId id : drained) {
    context.effects.emplace_back(Dismiss{id, OkStatus()});
    workers.Remove(id);
  }

  // Someone is waiting at a terminal for a probe, so those come first, and then the oldest job.
  const std::vector<int64_t> waiting = probes.Waiting();
  std::vector<Job*> takers = jobs.Queue();
  std::erase_if(takers, [](const Job* job) {
    return job->parts().rejoin.awaiting() || job->MaxWorkers() == 0;
  });
  std::vector<Request> requests;
  requests.reserve(waiting.size() + takers.size());
  for (const int64_t number : waiting)
    requests.push_back(RequestOf(probes.WaitingProbe(number), workers));
  std::vector<WorkerSlot> coming;
  for (const Job* job : takers) requests.push_back(RequestOf(*job, workers, coming));
  Schedule(requests, free, coming);
  for (size_t i = 0; i < waiting.size(); ++i)
    Lend(context, waiting[i], requests[i], workers, probes);
  for (size_t i = 0; i < takers.size(); ++i) {
    Grant(context, *takers[i], requests[waiting.size() + i], workers);
    Reclaim(*takers[i], jobs, workers);
  }
}

}  // namespace halfstep::coordinator
