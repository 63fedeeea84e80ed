#pragma once

#include <absl/time/clock.h>

#include <functional>
#include <memory>
#include <unordered_map>

#include "common/executor.h"
#include "coordinator/core/cluster.h"
#include "coordinator/server/cluster_metrics.h"
#include "coordinator/server/journal.h"

namespace halfstep::coordinator {

// The sending half of a worker's stream. No call blocks.
class WorkerLink {
 public:
  virtual ~WorkerLink() = default;
  virtual void Send(std::shared_ptr<const v1::ConnectResponse> message) = 0;
  // Ends the stream, after what was sent.
  virtual void Close(const Status& status) = 0;
  virtual void Cancel() = 0;
};

// Runs the core on one thread, and carries out its effects. Any other thread may call.
class Shell {
 public:
  Shell(Store store, SavedState saved, const Path& volume, Timeouts timeouts,
        prometheus::Registry& registry);
  ~Shell();

  // Returns work(cluster, context), after its effects.
  template <typename Work>
  auto Call(Work work) {
    return loop_.Call([&] {
      Context context{absl::Now()};
      auto result = work(*cluster_, context);
      CarryOutAll(context);
      return result;
    });
  }

  // The job as it is now, with up to `most` of its events.
  StatusOr<v1::WatchJobResponse> Read(const std::string& job, int64_t after_index, int64_t most);

  // These return at once.
  void OnWorkerJoined(WorkerId id, std::shared_ptr<WorkerLink> link, v1::Hello hello,
                      std::string host);
  void OnWorkerMessage(WorkerId id, v1::ConnectRequest message);
  void OnWorkerLost(WorkerId id);
  void OnTick();

  // From here on the core hears nothing, so jobs do not take our own shutdown for lost workers.
  void Freeze();

 private:
  void Post(std::function<void(Context&)> event);
  void CarryOutAll(Context& context);
  void Act(Effect& effect);
  void Publish(const AppendEvent& appended);

  Journal journal_;
  ClusterMetrics metrics_;
  std::unique_ptr<Cluster> cluster_;
  std::unordered_map<WorkerId, std::shared_ptr<WorkerLink>> links_;
  bool frozen_ = false;
  Executor loop_;  // Owns all of the above.
  Executor disk_;
};

}  // namespace halfstep::coordinator
