// Moves workers between jobs and probes, as the scheduler decides. A probe is a short trial that
// stores nothing, such as `halfstep verify` or `halfstep doctor`.
#pragma once

#include "coordinator/cluster/job_table.h"
#include "coordinator/cluster/probe_runner.h"
#include "coordinator/cluster/worker_registry.h"

namespace halfstep::coordinator {

// `worker` as the member of a job, with no replica yet.
Member MemberFor(WorkerId id, const v1::Worker& worker);

// Frees the workers that `job` has let go of, and keeps its place in the queue up to date. Call it
// after each of the job's events. Returns whether other jobs may now get workers.
bool Reclaim(Job& job, JobTable& jobs, WorkerRegistry& workers);

// Asks the scheduler how to share out the workers, and carries out its answer: it gives free
// workers to probes and jobs, has jobs give up workers to others, and tells those that get none
// why.
void Dispatch(Context& context, JobTable& jobs, WorkerRegistry& workers, ProbeRunner& probes);

// How many of the pool's workers the jobs that are queued or running ask for, within their owners'
// limits.
struct Demand {
  int64_t needed = 0;  // For every job to have its minimum.
  int64_t wanted = 0;  // For every job to have all that it could give work to.
};
// By engine.
std::map<std::string, Demand> MeasureDemand(const JobTable& jobs, const WorkerRegistry& workers);

}  // namespace halfstep::coordinator
