#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "common/process/address.h"
#include "common/process/credentials.h"
#include "halfstep/v1/job_service.pb.h"

namespace halfstep::cli {

class RpcChannel;

// The job API, as blocking calls. An argument `job` is a job's id or name. A coordinator that does
// not answer within seconds gives kUnavailable, and a request that names the wrong thing gives
// kInvalidArgument. Copies share one channel.
class Connection {
 public:
  // Receives each update of a job, and returns whether to go on watching.
  using Watcher = std::function<bool(const v1::WatchJobResponse&)>;

  // Makes a connection to `coordinator` with `credentials`, without waiting for an answer.
  static StatusOr<Connection> Open(const Address& coordinator, const Credentials& credentials);
  // Makes a connection to a `coordinator` that takes no credentials.
  explicit Connection(const Address& coordinator);

  // Returns the channel, for calls to the coordinator's other services.
  RpcChannel& channel() { return *channel_; }

  // Waits up to `timeout` for a coordinator that may be starting, and returns whether it is there.
  bool AwaitCoordinator(std::chrono::seconds timeout);

  // Queues the job in `request`, and returns the job.
  StatusOr<v1::Job> Submit(const v1::SubmitJobRequest& request);
  // Returns the present state of `job`.
  StatusOr<v1::Job> Get(const std::string& job);
  // Asks `job` to end, after a checkpoint unless `skip_checkpoint` is true.
  StatusOr<v1::Job> Cancel(const std::string& job, bool skip_checkpoint);
  // Queues the stopped job that `request` names again.
  StatusOr<v1::ResumeJobResponse> Resume(const v1::ResumeJobRequest& request);
  // Asks `job` to write a checkpoint and free its workers.
  StatusOr<v1::Job> Pause(const std::string& job);
  // Asks `job` to write a checkpoint.
  StatusOr<v1::Job> Checkpoint(const std::string& job);
  // Asks `job` to write its model.
  StatusOr<v1::Job> Export(const v1::ExportJobRequest& request);
  // Forgets `job`, which has ended, and waits until its files are removed.
  StatusOr<v1::Job> Delete(const std::string& job);
  // Asks `job` to change its settings by `amendment`.
  StatusOr<v1::UpdateJobResponse> Update(const std::string& job, const v1::Amendment& amendment);
  // Keeps `worker` from all work, or lets it back in if `lift` is true.
  Status Cordon(const std::string& worker, bool lift);
  // Returns the jobs that `request` asks for, of all pages.
  StatusOr<v1::ListJobsResponse> ListJobs(v1::ListJobsRequest request = {});
  // Returns what has been logged about `job`.
  StatusOr<std::string> Logs(const std::string& job);
  // Returns the connected workers.
  StatusOr<v1::ListWorkersResponse> ListWorkers();
  // Returns one page of the events of `job` after `after_index`.
  StatusOr<v1::GetHistoryResponse> History(const std::string& job, int64_t after_index);
  // Calls `reader` with each page of the events that `job` has had so far, after `after_index`.
  Status ReadHistory(const v1::Job& job,
                     const std::function<void(const v1::GetHistoryResponse&)>& reader,
                     int64_t after_index = 0);
  // Runs `probe` on a worker, and waits for as long as that takes.
  StatusOr<v1::ProbeResult> RunProbe(const v1::Probe& probe);
  // Calls `watcher` with the updates of `job` after the event `after_index`, until the job ends or
  // `watcher` returns false. Carries on if a lost coordinator is back within two minutes.
  Status Watch(const std::string& job, int64_t after_index, const Watcher& watcher);

 private:
  explicit Connection(std::shared_ptr<RpcChannel> channel) : channel_(std::move(channel)) {}

  std::shared_ptr<RpcChannel> channel_;
};

}  // namespace halfstep::cli
