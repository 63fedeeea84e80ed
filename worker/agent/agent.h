#pragma once

#include <absl/time/time.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>

#include "common/executor.h"
#include "common/process/log.h"
#include "common/process/metrics.h"
#include "worker/agent/session.h"
#include "worker/engine/replica.h"

namespace halfstep {

// The shell around the protocol: it feeds the Session, and runs its effects on the device's thread.
// The thread that reads the coordinator's stream calls in, and is never held up by a task.
class Agent {
 public:
  // May be called from any thread. A message that cannot be sent is dropped.
  using Sender = std::function<void(const worker::v1::ConnectRequest&)>;

  // With `advertised_host` empty, peers use the address that the coordinator sees.
  Agent(Device& device, std::string name, std::string advertised_host,
        prometheus::Registry& registry, Sender send);

  void OnMessage(const worker::v1::ConnectResponse& message);
  void OnDisconnected();
  // Adds what it has kept to a Hello.
  worker::v1::Hello Introduce(worker::v1::Hello hello);

  // Sends a heartbeat, and returns the time until the next is due.
  absl::Duration Beat();
  // From here on its heartbeats ask to go. Returns whether a job still counts on it.
  bool Drain();
  // Whether the device's thread ended all that it was given within this time.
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

  // With mutex_ held.
  void CarryOut(std::vector<protocol::Effect> effects);
  void BeginRendezvous(const worker::v1::TaskId& task);

  // On the device's thread.
  void Settle(const worker::v1::Decision& decision);
  void Run(const worker::v1::Plan& plan, const std::shared_ptr<Rendezvous>& rendezvous,
           const std::string& host, uint64_t connection);
  Status Form(const worker::v1::Plan& plan, const std::shared_ptr<Rendezvous>& rendezvous,
              const std::string& host, worker::v1::Formed& result);
  void ReportSlowPaths(worker::v1::Report& report);
  // Hands a pending snapshot to the writer's thread, and reports when it is on disk.
  void WriteInBackground(const worker::v1::Plan& plan, uint64_t connection);
  void Drop();

  const std::string name_;
  const std::string advertised_host_;
  const Sender send_;
  prometheus::Registry& registry_;
  SeriesSet series_;
  prometheus::Gauge& memory_;

  std::mutex mutex_;
  protocol::Session session_;
  std::shared_ptr<Rendezvous> rendezvous_;
  std::string host_;
  uint64_t connection_ = 0;  // A new coordinator may reuse the names of an old one's tasks.
  absl::Duration heartbeat_interval_ = absl::Seconds(1);
  bool draining_ = false;

  std::atomic<int64_t> written_blocks_ = 0;
  const std::shared_ptr<LoadProgress> loading_ = std::make_shared<LoadProgress>();

  Executor writer_thread_;

  Device& device_;
  std::unique_ptr<Replica> replica_;
  std::optional<JobMetrics> metrics_;
  absl::Duration settle_time_;  // Since the last report.
  absl::Time reported_;
  LogSubject subject_;
  std::set<std::string> logged_slow_paths_;
  Executor device_thread_;  // Owns the members from device_ on.
};

}  // namespace halfstep
