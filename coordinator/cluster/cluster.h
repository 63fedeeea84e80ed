#pragma once

#include <algorithm>
#include <string>

#include "coordinator/cluster/job_table.h"
#include "coordinator/cluster/probe_runner.h"
#include "coordinator/cluster/worker_registry.h"

namespace halfstep::coordinator {

// How long a coordinator waits for workers.
struct Timeouts {
  // A worker that sends nothing for this long is taken for frozen or cut off.
  absl::Duration heartbeat = absl::Seconds(10);
  // How long a restarted coordinator waits for a job's workers. It is more than they take to notice
  // that a coordinator's machine is gone.
  absl::Duration reconnect = absl::Seconds(15);

  // As `heartbeat`, for a worker that holds up an attempt, and whose state another worker has too.
  absl::Duration dispensable() const {
    return std::max(heartbeat / 4, std::min(heartbeat, absl::Milliseconds(2500)));
  }
};

// The coordinator's core. It routes each command and each worker's message to the job or the probe
// that it is for, and then has the workers shared out anew. It is pure: every call takes the time
// from its Context, and leaves its effects there. Its errors are those that job_service.proto and
// worker_service.proto list. One thread may call at a time.
//
// Invariant: a worker is assigned to a job exactly if it is that job's member, and a worker that a
// probe has borrowed is assigned to none.
class Cluster {
 public:
  // Takes over what an earlier coordinator `saved`, and queues the jobs that were at work. `tag`
  // and `limits` are as for JobTable.
  Cluster(Context& context, Sandbox sandbox, SavedState saved, Timeouts timeouts = {},
          std::string tag = "", OwnerLimits limits = {});
  // An error that names an invariant of any part of the core, if one is broken.
  Status CheckInvariants() const;

  // The jobs, to look up and to list.
  const JobTable& jobs() const { return jobs_; }
  const WorkerRegistry& workers() const { return workers_; }
  // The probes, from which a caller of StartProbe takes its result.
  ProbeRunner& probes() { return probes_; }
  // The workers that are connected, and the cordoned ones that are not.
  v1::ListWorkersResponse ListWorkers() const;

  // Each of these answers the call of JobService that takes its request.
  StatusOr<v1::SubmitJobResponse> Submit(Context& context, const v1::SubmitJobRequest& request);
  StatusOr<v1::CancelJobResponse> Cancel(Context& context, const v1::CancelJobRequest& request);
  StatusOr<v1::ResumeJobResponse> Resume(Context& context, const v1::ResumeJobRequest& request);
  StatusOr<v1::PauseJobResponse> Pause(Context& context, const v1::PauseJobRequest& request);
  StatusOr<v1::CheckpointJobResponse> Checkpoint(Context& context,
                                                 const v1::CheckpointJobRequest& request);
  StatusOr<v1::ExportJobResponse> Export(Context& context, const v1::ExportJobRequest& request);
  StatusOr<v1::UpdateJobResponse> Update(Context& context, const v1::UpdateJobRequest& request);
  StatusOr<v1::CordonWorkerResponse> Cordon(Context& context,
                                            const v1::CordonWorkerRequest& request);
  // Forgets a job that has ended. The caller removes its files.
  StatusOr<v1::DeleteJobResponse> Delete(Context& context, const v1::DeleteJobRequest& request);
  // Returns the probe's number, which the caller must have probes() forget in the end.
  StatusOr<int64_t> StartProbe(Context& context, const v1::Probe& probe);

  // A worker has said `hello` from `host`. After an error it is not a part of the cluster.
  Status OnWorkerJoined(Context& context, WorkerId id, const worker::v1::Hello& hello,
                        const std::string& host);
  // Takes any later message of a worker. One from a worker that is gone is ignored.
  void OnWorkerMessage(Context& context, WorkerId id, worker::v1::ConnectRequest message);
  // A worker's stream has ended.
  void OnWorkerLost(Context& context, WorkerId id);
  // Takes the answer to an OpenFolder.
  void OnFolderOpened(Context& context, const std::string& job_id,
                      StatusOr<FolderContents> contents);
  // Takes the answer to a Commit.
  void OnCommitted(Context& context, const std::string& job_id, const Status& status);
  // Puts a warning in the history of the job `job_id`, unless that has stopped or is gone.
  void Warn(Context& context, const std::string& job_id, const std::string& message,
            v1::WarningKind kind);
  // Call it a few times a second. Every timeout counts the time between these calls, up to a second
  // each, so that a coordinator that was frozen, or whose clock was set, blames no worker.
  void OnTick(Context& context);
  // Has every job stop training and save its steps, since the coordinator is about to exit. Returns
  // whether all have. Call it until they have, or there is no more time.
  bool Suspend(Context& context);

 private:
  // Runs command(transaction, response) on the job `name`, and fills in the response's job.
  template <typename Response, typename Handler>
  StatusOr<Response> RunCommand(Context& context, const std::string& name, Handler handler);
  // Takes a worker out of the cluster. With an error, its stream is ended too, so that it can come
  // back only through a new Hello.
  void Drop(Context& context, WorkerId id, const Status& why);

  // Drops the workers that have been silent for too long.
  void DropSilent(Context& context, absl::Duration elapsed);

  const Timeouts timeouts_;
  absl::Time last_tick_;
  JobTable jobs_;
  WorkerRegistry workers_;
  ProbeRunner probes_;
};

}  // namespace halfstep::coordinator
