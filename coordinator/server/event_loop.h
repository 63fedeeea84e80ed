#pragma once

#include <absl/functional/function_ref.h>
#include <absl/time/clock.h>

#include <future>
#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "common/executor.h"
#include "coordinator/archive/archiver.h"
#include "coordinator/cluster/cluster.h"
#include "coordinator/server/cluster_metrics.h"
#include "coordinator/server/job_board.h"
#include "coordinator/server/uses.h"
#include "coordinator/store/job_logs.h"
#include "coordinator/store/journal.h"

namespace halfstep::coordinator {

// The sending half of a worker's stream. No call blocks.
class WorkerLink {
 public:
  virtual ~WorkerLink() = default;
  // Queues `message` for the worker.
  virtual void Send(std::shared_ptr<const worker::v1::ConnectResponse> message) = 0;
  // Ends the stream with `status`, after the messages already queued.
  virtual void Close(const Status& status) = 0;
  // Ends the stream at once.
  virtual void Cancel() = 0;
};

// Gives the core one event at a time, and carries out its effects. Any thread may call, and does
// the work itself: to hand each report to another thread would cost more than all that the core
// does.
class EventLoop {
 public:
  // What the operator has chosen.
  struct Settings {
    Sandbox sandbox;
    Timeouts timeouts;
    OwnerLimits limits;
    std::string archive;  // An rclone path; empty for none.
  };

  // Rebuilds the cluster from `saved`, and writes to `store`. `metrics` must outlive the loop.
  EventLoop(Store store, SavedState saved, const Settings& settings, ClusterMetrics& metrics);
  ~EventLoop();

  const Sandbox& sandbox() const { return sandbox_; }
  JobBoard& board() { return board_; }
  JobLogs& logs() { return logs_; }

  // Runs work(cluster, context) under the lock, carries out its effects, and returns its result.
  template <typename Work>
  auto Call(Work work) {
    const std::lock_guard lock(mutex_);
    Context context{absl::Now()};
    auto result = work(*cluster_, context);
    CarryOutAll(context);
    return result;
  }

  // Gives the core's `command` its `request`, on behalf of `caller`.
  template <typename Request, typename Response>
  StatusOr<Response> Order(const Caller& caller,
                           StatusOr<Response> (Cluster::*command)(Context&, const Request&),
                           const Request& request) {
    return Call([&](Cluster& cluster, Context& context) {
      context.caller = caller;
      return (cluster.*command)(context, request);
    });
  }

  // Returns a copy of what the unfinished jobs read and write on the volume.
  std::vector<Use> Uses() {
    return Call([](Cluster& cluster, Context& /*context*/) { return UsesOf(cluster); });
  }

  // Returns `job`, an id or a name as `caller` means it, as it is now, with up to `max_events`
  // events after `after_index`.
  StatusOr<v1::WatchJobResponse> Read(const Caller& caller, const std::string& job,
                                      int64_t after_index, int64_t max_events);

  // Offers the cluster the worker `id`, which sent `hello` from `host`. Closes `link` on a refusal.
  void OnWorkerJoined(WorkerId id, const std::shared_ptr<WorkerLink>& link,
                      const worker::v1::Hello& hello, const std::string& host);
  // Gives the cluster a `message` from the worker `id`.
  void OnWorkerMessage(WorkerId id, worker::v1::ConnectRequest message);
  // Tells the cluster that the stream of the worker `id` has ended.
  void OnWorkerLost(WorkerId id);
  // Retries failed writes, lets the cluster check its timeouts, and refreshes the metrics.
  void OnTick();

  // Cancels the workers' streams and ignores all later worker, disk and timer events, so that jobs
  // do not take the coordinator's own shutdown for lost workers.
  void Freeze();

 private:
  void Handle(absl::FunctionRef<void(Context&)> event);
  void CarryOutAll(Context& context);
  void Act(Effect& effect);
  // Fetches what the folder is to get from remotes, which may take long, and then has it read.
  void PrepareFolder(const OpenFolder& open);
  void ReadFolder(const OpenFolder& open, const Status& prepared);
  void OnJobSaved(const store::v1::JobRecord& record);
  void OnWorkerLog(WorkerId id, const worker::v1::LogEntry& entry);
  void Publish(const AppendEvent& appended);
  void AddArchiveState(v1::Job& job);

  const Sandbox sandbox_;
  Journal journal_;
  ClusterMetrics& metrics_;
  std::unique_ptr<Cluster> cluster_;
  std::unordered_map<WorkerId, std::shared_ptr<WorkerLink>> links_;
  bool frozen_ = false;
  std::list<std::future<void>> preparations_;
  std::mutex mutex_;  // Guards all of the above.
  JobBoard board_;
  JobLogs logs_;
  std::optional<Archiver> archiver_;
  Executor disk_;
};

}  // namespace halfstep::coordinator
