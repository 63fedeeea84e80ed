#pragma once

#include <absl/time/time.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "common/executor.h"
#include "common/process/log.h"
#include "common/process/metrics.h"
#include "worker/agent/engine.h"
#include "worker/engine/replica.h"

namespace halfstep {

// The engine that trains with Halfstep's own kernels. It runs tasks on one thread, which owns the
// device and the replica, and writes snapshots on another.
class NativeEngine final : public Engine {
 public:
  // Carries out a task that is a probe, on the device's thread.
  using Prober = std::function<Status(Device& device, const Task& task, v1::ProbeResult& result)>;

  // `device` and `registry` must outlive this. `name` is the worker's, for logs and metrics.
  NativeEngine(Device& device, std::string name, prometheus::Registry& registry, Prober prober);

  void Run(Task task) override;
  void Settle(const worker::v1::Decision& decision) override;
  void Drop() override;
  Activity activity() const override;

  // Whether the device's thread ended all that it was given within `timeout`.
  bool AwaitIdle(absl::Duration timeout);

 private:
  // A job's series, and the attempt that is waiting for its verdict.
  struct JobMetrics {
    JobMetrics(prometheus::Registry& registry, const std::string& job_id,
               const std::string& job_name)
        : series(registry, {{"job_id", job_id}, {"job_name", job_name}}),
          attempts(series, "halfstep_worker_") {}

    SeriesSet series;
    AttemptMetrics attempts;
    v1::AttemptEvent attempt;
  };

  // These run on the device's thread.
  void SettleNow(const worker::v1::Decision& decision);
  void RunNow(const Task& task);
  Status Perform(const Task& task, worker::v1::Report& report);
  Status Form(const Task& task, worker::v1::Formed& result);
  void ReportSlowPaths(worker::v1::Report& report);
  // Hands a pending snapshot to the writer's thread, which reports when it is on disk.
  void WriteInBackground(const Task& task);
  void DropNow();

  const std::string name_;
  const Prober prober_;
  prometheus::Registry& registry_;
  SeriesSet series_;
  prometheus::Gauge& memory_;
  std::atomic<int64_t> written_blocks_ = 0;
  const std::shared_ptr<LoadProgress> loading_ = std::make_shared<LoadProgress>();
  Executor writer_thread_;

  Device& device_;
  std::unique_ptr<Replica> replica_;
  int32_t fewest_shards_ = 0;  // As in Report.
  std::optional<JobMetrics> metrics_;
  absl::Duration settle_time_;  // Since the last report.
  absl::Time reported_;
  LogSubject subject_;
  std::set<std::string> logged_slow_paths_;
  Executor device_thread_;  // Owns the members from device_ on.
};

}  // namespace halfstep
