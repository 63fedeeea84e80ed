#pragma once

#include <absl/functional/function_ref.h>
#include <absl/time/clock.h>

#include <memory>
#include <mutex>
#include <unordered_map>

#include "common/executor.h"
#include "coordinator/cluster/cluster.h"
#include "coordinator/server/cluster_metrics.h"
#include "coordinator/server/uses.h"
#include "coordinator/store/journal.h"

namespace halfstep::coordinator {

// The sending half of a worker's stream. No call blocks.
class WorkerLink {
 public:
  virtual ~WorkerLink() = default;
  virtual void Send(std::shared_ptr<const worker::v1::ConnectResponse> message) = 0;
  // Ends the stream, after what was sent.
  virtual void Close(const Status& status) = 0;
  virtual void Cancel() = 0;
};

// Gives the core one event at a time, and carries out its effects. Any thread may call, and does
// the work itself: to hand each report to another thread would cost more than all that the core
// does.
class EventLoop {
 public:
  EventLoop(Store store, SavedState saved, Sandbox sandbox, Timeouts timeouts,
            ClusterMetrics& metrics);
  ~EventLoop();

  const Sandbox& sandbox() const { return sandbox_; }

  // Returns work(cluster, context), after its effects.
  template <typename Work>
  auto Call(Work work) {
    const std::lock_guard lock(mutex_);
    Context context{absl::Now()};
    auto result = work(*cluster_, context);
    CarryOutAll(context);
    return result;
  }

  std::vector<Use> Uses() {
    return Call([](Cluster& cluster, Context& /*context*/) { return UsesOf(cluster); });
  }

  // The job as it is now, with up to `most` of its events.
  StatusOr<v1::WatchJobResponse> Read(const std::string& job, int64_t after_index, int64_t most);

  void OnWorkerJoined(WorkerId id, const std::shared_ptr<WorkerLink>& link,
                      const worker::v1::Hello& hello, const std::string& host);
  void OnWorkerMessage(WorkerId id, worker::v1::ConnectRequest message);
  void OnWorkerLost(WorkerId id);
  void OnTick();

  // From here on the core hears nothing, so jobs do not take our own shutdown for lost workers.
  void Freeze();

 private:
  void Handle(absl::FunctionRef<void(Context&)> event);
  void CarryOutAll(Context& context);
  void Act(Effect& effect);
  void Publish(const AppendEvent& appended);

  const Sandbox sandbox_;
  Journal journal_;
  ClusterMetrics& metrics_;
  std::unique_ptr<Cluster> cluster_;
  std::unordered_map<WorkerId, std::shared_ptr<WorkerLink>> links_;
  bool frozen_ = false;
  std::mutex mutex_;  // Guards all of the above.
  Executor disk_;
};

}  // namespace halfstep::coordinator
