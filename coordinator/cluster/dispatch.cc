#include "coordinator/cluster/dispatch.h"

#include <algorithm>

#include "common/arithmetic.h"
#include "common/spec/engines.h"
#include "common/spec/spec.h"
#include "common/text.h"
#include "coordinator/cluster/quotas.h"
#include "coordinator/cluster/scheduler.h"
#include "coordinator/job/commands.h"
#include "coordinator/job/members.h"

namespace halfstep::coordinator {
namespace {

WorkerSlot SlotOf(WorkerId id, const v1::Worker& worker) {
  return {id, worker.device_kind(), worker.node(), DedicatedFolderOf(worker), worker.engine()};
}

// The engine to try for a job that leaves it open: the native one, unless only the other is there.
std::string_view FirstEngine(const WorkerRegistry& workers,
                             std::optional<std::string_view> folder = std::nullopt) {
  const auto is_connected = [&](std::string_view engine) {
    return std::ranges::any_of(workers.workers(), [&](const auto& entry) {
      return entry.second.engine() == engine && DedicatedFolderOf(entry.second) == folder &&
             !entry.second.cordoned() && !entry.second.draining();
    });
  };
  return !is_connected(kNativeEngine) && is_connected(kTransformersEngine) ? kTransformersEngine
                                                                           : kNativeEngine;
}

std::string_view EngineOf(const Job& job, const WorkerRegistry& workers) {
  const JobParts& parts = job.parts();
  if (!parts.engine.is_open()) return parts.engine.name();
  return parts.members().empty() ? FirstEngine(workers, DedicatedFolderOf(job.view()))
                                 : std::string_view(parts.members().front().engine);
}

// A limit that was lowered holds for the jobs that an owner has already.
int32_t PriorityOf(const JobParts& job, const OwnerLimits& limits) {
  return std::min(job.spec().priority(), limits.PriorityOf(job.owner).value_or(INT32_MAX));
}

// Says which workers `request` is for, unless any of the usual ones would do.
std::string WhichWorkers(const Job& job, const Request& request) {
  if (job.view().spec().has_script())
    return fmt::format(" started from its script with HALFSTEP_JOB={}",
                       ShellWord(job.view().spec().name()));
  if (request.job_folder) return " started with `halfstep join`";
  return request.engine == kTransformersEngine ? " started with --engine transformers" : "";
}

Request RequestOf(const v1::Probe& probe, const WorkerRegistry& workers) {
  // A script is tried out by a cluster of its own, in which it has the volume's root.
  if (probe.spec().has_script()) return {.job_folder = "."};
  if (!probe.has_doctor()) {
    const std::optional<EngineChoice> choice = EngineByKeys(probe.spec());
    if (!choice) return {.engine = FirstEngine(workers)};
    return {.engine = choice->engine == kNativeEngine ? kNativeEngine : kTransformersEngine};
  }
  const int64_t asked = probe.doctor().workers();
  const int64_t connected = std::ranges::count_if(workers.workers(), [](const auto& entry) {
    return entry.second.engine() == kNativeEngine && !entry.second.has_job_folder();
  });
  return {.min = asked > 0 ? asked : std::clamp<int64_t>(connected, 1, 2),
          .max = asked > 0 ? asked : kMaxWorkers,
          .engine = kNativeEngine};
}

// Adds to `coming` the job's members that are leaving it, and will then be free.
Request RequestOf(const Job& job, const OwnerLimits& limits, const WorkerRegistry& workers,
                  std::vector<WorkerSlot>& coming) {
  const JobParts& parts = job.parts();
  Request request{.job_id = parts.id,
                  .priority = PriorityOf(parts, limits),
                  .min = std::min(parts.spec().workers().min(), job.MaxWorkers()),
                  .max = job.MaxWorkers(),
                  .unfit = &parts.membership.unfit(),
                  .slow = &parts.paces.stragglers(),
                  .job_folder = DedicatedFolderOf(job.view()),
                  .engine = EngineOf(job, workers)};
  std::vector<WorkerSlot> newcomers;
  for (const Member& member : parts.members()) {
    const v1::Worker& worker = workers.workers().at(member.id);
    const WorkerSlot slot = SlotOf(member.id, worker);
    request.kind = slot.kind;
    if (!member.leaving) {
      (parts.IsCurrent(member) ? request.held : newcomers).push_back(slot);
      // It asks for one more in the place of each straggler.
      if (request.slow->contains(member.id)) ++request.max;
      continue;
    }
    ++request.leaving;
    if (!worker.draining() && !worker.cordoned()) coming.push_back(slot);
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
  if (!request.yields.empty()) {
    job.Handle(context, [&](Transaction& tx) {
      if (!request.preempted_by.empty())
        NotePreemption(tx, static_cast<int>(request.yields.size()),
                       std::string(request.preempted_by));
      LetGo(tx, request.yields);
    });
  }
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
  } else if (request.is_over_quota && job.view().state() == v1::JOB_STATE_QUEUED) {
    job.ExplainWait(
        fmt::format("waiting for other jobs of {0}, which have all the workers that {0} may use",
                    job.view().owner()));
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

// The jobs that could take workers now, by falling priority and then by age.
std::vector<Job*> ListTakers(JobTable& jobs) {
  std::vector<Job*> takers = jobs.Queue();
  std::erase_if(takers, [](const Job* job) {
    return job->parts().rejoin.awaiting() || job->MaxWorkers() == 0;
  });
  std::ranges::stable_sort(takers, std::greater(),
                           [&](const Job* job) { return PriorityOf(job->parts(), jobs.limits()); });
  return takers;
}

// `requests` are those of `takers`.
void ApplyQuotas(JobTable& jobs, std::span<Job* const> takers, std::span<Request> requests) {
  std::map<std::string, std::vector<Request*>> by_owner;
  for (size_t i = 0; i < takers.size(); ++i) {
    if (!requests[i].job_folder) by_owner[takers[i]->view().owner()].push_back(&requests[i]);
  }
  std::map<std::string, int64_t> tied_up;  // In jobs that are stopping, or await their workers.
  for (const Job* job : jobs.Queue()) {
    if (!job->view().has_own_workers() &&
        (job->parts().rejoin.awaiting() || job->MaxWorkers() == 0))
      tied_up[job->view().owner()] += std::ssize(job->parts().members());
  }
  for (const auto& [owner, own] : by_owner) {
    const std::optional<int> quota = jobs.limits().WorkersOf(owner);
    if (!quota) continue;
    own.front()->leaving += tied_up[owner];
    ApplyQuota(own, *quota);
  }
}

}  // namespace

std::map<std::string, Demand> MeasureDemand(const JobTable& jobs, const WorkerRegistry& workers) {
  std::map<std::string, Demand> demands = {{kNativeEngine, {}}, {kTransformersEngine, {}}};
  std::map<std::string, Demand> used;  // By owner.
  for (const Job* job : jobs.Queue()) {
    const v1::JobSpec& spec = job->parts().spec();
    if (job->view().has_own_workers() || job->parts().lifecycle.stopped()) continue;
    // One that is stopping needs its workers until its last files are written.
    const int64_t held = std::ssize(job->parts().members());
    const int64_t most = job->MaxWorkers() > 0 ? job->MaxWorkers() : held;
    const int64_t useful =
        CeilDiv(spec.batch().size(), std::max(1, spec.batch().micro_size())) * StagesOf(spec);
    const int64_t least = std::min<int64_t>(spec.workers().min(), most);
    const int64_t quota = jobs.limits().WorkersOf(job->view().owner()).value_or(kMaxWorkers);
    Demand& own = used[job->view().owner()];
    const Demand more{std::min(least, quota - own.needed),
                      std::min(std::clamp(useful, least, most), quota - own.wanted)};
    for (Demand* sum : {&own, &demands[std::string(EngineOf(*job, workers))]})
      *sum = {sum->needed + more.needed, sum->wanted + more.wanted};
  }
  return demands;
}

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

  // Someone is waiting at a terminal for a probe, so those come first.
  const std::vector<int64_t> waiting = probes.Waiting();
  const std::vector<Job*> takers = ListTakers(jobs);
  std::vector<Request> requests;
  requests.reserve(waiting.size() + takers.size());
  for (const int64_t number : waiting)
    requests.push_back(RequestOf(probes.WaitingProbe(number), workers));
  std::vector<WorkerSlot> coming;
  for (const Job* job : takers) requests.push_back(RequestOf(*job, jobs.limits(), workers, coming));
  ApplyQuotas(jobs, takers, std::span(requests).subspan(waiting.size()));
  Schedule(requests, free, coming);
  for (size_t i = 0; i < waiting.size(); ++i)
    Lend(context, waiting[i], requests[i], workers, probes);
  for (size_t i = 0; i < takers.size(); ++i) {
    Grant(context, *takers[i], requests[waiting.size() + i], workers);
    Reclaim(*takers[i], jobs, workers);
  }
}

}  // namespace halfstep::coordinator
