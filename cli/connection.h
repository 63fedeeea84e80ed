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

// The job API, as plain calls. A coordinator that does not answer within seconds is kUnavailable,
// and a request that names the wrong thing is kInvalidArgument.
class Connection {
 public:
  using Watcher = std::function<bool(const v1::WatchJobResponse&)>;

  static StatusOr<Connection> Open(const Address& coordinator, const Credentials& credentials);
  // To one that takes no credentials.
  explicit Connection(const Address& coordinator);

  RpcChannel& line() { return *line_; }

  // Waits for a coordinator that may be starting, and returns whether it is there.
  bool AwaitCoordinator(std::chrono::seconds patience);

  StatusOr<v1::Job> Submit(const v1::SubmitJobRequest& request);
  StatusOr<v1::Job> Get(const std::string& job);
  StatusOr<v1::Job> Cancel(const std::string& job, bool skip_checkpoint);
  StatusOr<v1::ResumeJobResponse> Resume(const v1::ResumeJobRequest& request);
  StatusOr<v1::Job> Pause(const std::string& job);
  StatusOr<v1::Job> Checkpoint(const std::string& job);
  StatusOr<v1::Job> Export(const std::string& job);
  StatusOr<v1::Job> Delete(const std::string& job);
  StatusOr<v1::UpdateJobResponse> Update(const std::string& job, const v1::Amendment& amendment);
  Status Cordon(const std::string& worker, bool lift);
  // All pages.
  StatusOr<v1::ListJobsResponse> ListJobs();
  StatusOr<v1::ListWorkersResponse> ListWorkers();
  // One page.
  StatusOr<v1::GetHistoryResponse> History(const std::string& job, int64_t after_index);
  // All of its events so far, a page at a time.
  Status ReadHistory(const v1::Job& job,
                     const std::function<void(const v1::GetHistoryResponse&)>& reader);
  // It waits for as long as the probe takes.
  StatusOr<v1::ProbeResult> RunProbe(const v1::Probe& probe);
  // Until the job ends, or `watcher` returns false. It carries on if the coordinator is back within
  // two minutes.
  Status Watch(const std::string& job, int64_t after_index, const Watcher& watcher);

 private:
  explicit Connection(std::shared_ptr<RpcChannel> line) : line_(std::move(line)) {}

  std::shared_ptr<RpcChannel> line_;
};

}  // namespace halfstep::cli
