#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "coordinator/cluster/probe_runner.h"
#include "coordinator/cluster/scheduler.h"
#include "coordinator/job/job.h"
#include "halfstep/v1/job_service.pb.h"

namespace halfstep::coordinator {

inline constexpr size_t kMaxLiveJobs = 1000;

struct Timeouts {
  // A worker that sends nothing for this long is taken for frozen or cut off.
  absl::Duration heartbeat = absl::Seconds(10);
  // How long a restarted coordinator waits for a job's workers. It is more than they take to notice
  // that a coordinator's machine is gone.
  absl::Duration reconnect = absl::Seconds(15);
};

// The coordinator's core: the queue of jobs, and the workers that they share. Its errors are those
// that job_service.proto and worker_service.proto list.
class Cluster {
 public:
  // Jobs that were at work are queued again. `tag` ends the names of new jobs' folders, and tells
  // them from those of any other coordinator on the volume.
  Cluster(Context& context, Sandbox sandbox, SavedState saved, Timeouts timeouts = {},
          std::string tag = "");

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

  // The caller removes the job's files.
  StatusOr<v1::DeleteJobResponse> Delete(Context& context, const v1::DeleteJobRequest& request);

  // Returns the probe's number, which the caller must have probes() forget in the end.
  StatusOr<int64_t> StartProbe(Context& context, const v1::Probe& probe);
  ProbeRunner& probes() { return probes_; }

  // By id, or else the newest of that name; after "id:", by id alone. The pointer is good until the
  // job is deleted.
  StatusOr<const v1::Job*> Get(const std::string& job) const;
  StatusOr<v1::ListJobsResponse> ListJobs(const v1::ListJobsRequest& request) const;
  v1::ListWorkersResponse ListWorkers() const;
  std::vector<const v1::Job*> LiveJobs() const;
  std::vector<const v1::Job*> AllJobs() const;

  Status OnWorkerJoined(Context& context, WorkerId id, const worker::v1::Hello& hello,
                        const std::string& host);
  void OnWorkerMessage(Context& context, WorkerId id, worker::v1::ConnectRequest message);
  void OnWorkerLost(Context& context, WorkerId id);
  void OnFolderOpened(Context& context, const std::string& job_id,
                      StatusOr<FolderContents> contents);
  void OnCommitted(Context& context, const std::string& job_id, const Status& status);
  // Call it a few times a second. Every timeout counts the time between these calls, up to a second
  // each, so that a coordinator that was frozen, or whose clock was set, blames no worker.
  void OnTick(Context& context);

 private:
  struct Worker {
    v1::Worker info;
    Job* job = nullptr;
    absl::Duration silence;
  };

  StatusOr<int64_t> NumberOf(const std::string& job) const;
  // For a command that ends or removes a job: refuses a name that could also mean another than the
  // one that NumberOf gives. With `live_only`, jobs that have ended are not counted as others.
  Status CheckUnambiguous(const std::string& job, bool live_only) const;
  Status CheckRoom() const;
  Job& Add(store::v1::JobRecord&& record, worker::v1::ProgressRecord&& progress_record = {});
  // Runs command(job, response), and fills in the response's job.
  template <typename Response, typename Command>
  StatusOr<Response> Tell(Context& context, const std::string& name, Command command);

  // cluster_workers.cc.

  bool IsCordoned(const v1::Worker& info) const;
  void TakeBack(Context& context, WorkerId id, const worker::v1::RejoinInfo& rejoin_info);
  void Drop(Context& context, WorkerId id, const Status& why);
  void Evict(Context& context, WorkerId id, const Status& why);
  // Takes back the workers that a job has let go of, and offers them to the queue.
  void Settle(Context& context, Job& job);
  // Whether there were any, or the job has ended.
  bool Reclaim(Job& job);
  void Schedule(Context& context);
  Claim ClaimOf(const Job& job, std::vector<WorkerSlot>& coming) const;
  Claim ClaimOf(const v1::Probe& probe) const;
  void Lend(Context& context, int64_t probe, const Claim& claim);
  void Grant(Context& context, Job& job, const Claim& claim);

  const Sandbox sandbox_;
  const Timeouts timeouts_;
  const std::string tag_;
  absl::Time last_tick_;
  store::v1::Cordons cordons_;
  std::map<int64_t, Job> jobs_;
  int64_t last_number_ = 0;
  std::set<int64_t> live_;  // The numbers of the jobs that have not ended, which is their queue.
  std::map<std::string, int64_t> by_id_;
  std::map<std::string, int64_t> by_key_;
  std::map<std::string, int64_t> by_folder_;
  std::map<WorkerId, Worker> workers_;
  ProbeRunner probes_;
};

}  // namespace halfstep::coordinator
