#pragma once

#include <functional>
#include <map>
#include <optional>

#include "common/spec/protocol.h"
#include "coordinator/cluster/cluster.h"
#include "tests/coordinator/memory_store.h"
#include "tests/support/specs.h"
#include "tests/support/status.h"
#include "worker/agent/session.h"

namespace halfstep::coordinator {

// A shell for the core, with a disk in memory and workers that answer when they are told to.
class FakeWorld {
 public:
  struct Worker {
    worker::v1::Hello hello;
    protocol::Session session;
    std::optional<worker::v1::Plan> plan;     // Not yet answered.
    std::vector<int64_t> applied;             // The steps of its decisions.
    std::optional<uint64_t> update_checksum;  // Until it copies or loads a replica.
    bool damaged = false;                     // Until it copies or loads a replica.
    uint64_t digest = 0;                      // Until it copies or loads a replica.
    bool deaf = false;                        // What is sent to it is lost.
    bool silent = false;                      // It sends no heartbeats.
    worker::v1::Heartbeat heartbeat;
  };

  FakeWorld() { Restart(); }

  // The coordinator dies, and comes back with what it had saved. All streams have ended.
  void Restart(bool loses_unsynced = false);

  template <typename Event>
  auto Do(Event event) {
    Context context{now, {.name = owner, .owner = owner}};
    auto result = event(*cluster_, context);
    CarryOut(context);
    return result;
  }
  void Tell(const std::function<void(Cluster&, Context&)>& event);
  // Lets time pass, with ticks and heartbeats.
  void Pass(absl::Duration time);

  WorkerId Join(const std::string& kind = "cpu", const std::string& node = "");
  WorkerId Connect(Worker worker, const worker::v1::RejoinInfo* claimed = nullptr);
  // A script's process, which serves the job that has this `folder`.
  WorkerId JoinAsScript(const std::string& folder);
  // A worker whose stream has ended comes back with what it has kept, or says it has, under a new
  // id.
  WorkerId Reconnect(WorkerId old, const worker::v1::RejoinInfo* claimed = nullptr);
  void Say(WorkerId id, const worker::v1::ConnectRequest& message);
  void Lose(WorkerId id);
  void Drain(WorkerId id);

  StatusOr<v1::SubmitJobResponse> TrySubmit(const std::string& changes, const std::string& key = "",
                                            const std::string& folder = "");
  std::string Submit(const std::string& changes = "") {
    return testing::Must(TrySubmit(changes)).job().id();
  }
  // Gives a command whose request is in protobuf's text form.
  template <typename Request, typename Response>
  Status Order(StatusOr<Response> (Cluster::*command)(Context&, const Request&),
               const std::string& text) {
    Request request;
    testing::MergeText(text, request);
    return Do([&](Cluster& core, Context& context) {
      return (core.*command)(context, request).status();
    });
  }
  Status Cancel(const std::string& id, bool skip_checkpoint = false);
  Status Resume(const std::string& id, const std::string& changes);

  // A successful report on the worker's plan, which it then no longer has.
  worker::v1::Report Finish(WorkerId id);
  void Report(WorkerId id, const worker::v1::Report& report);
  void Fail(WorkerId id, StatusCode code);
  // Ends the writing of the snapshots that are pending.
  void FinishWriting(const Status& status = OkStatus());

  // Answers plans, one at a time and in turn, until there are none or `stop` holds.
  void RunUntil(const std::function<bool()>& stop);
  void RunAll() {
    RunUntil([] { return false; });
  }
  // Until the first worker has been asked for this step.
  void RunToStep(int64_t step);
  // Returns once two workers have been asked for step 4.
  void Start(const std::string& changes = "") {
    Join();
    Join();
    Submit(changes);
    RunToStep(4);
  }

  const Cluster& cluster() const { return cluster_.value(); }
  const v1::Job& job(const std::string& id) const {
    return *testing::Must(cluster().jobs().Get(id));
  }
  const worker::v1::Plan& plan(WorkerId id) const { return workers.at(id).plan.value(); }

  // The steps of the events of one kind.
  template <typename Part>
  std::vector<int64_t> Steps(const Part& (v1::Event::*part)() const) const {
    std::vector<int64_t> steps;
    for (const v1::Event& event : events) {
      if (&(event.*part)() != &Part::default_instance()) steps.push_back((event.*part)().step());
    }
    return steps;
  }
  // One to a line.
  std::string Warnings() const;

  // Changes what a worker reports on an attempt.
  std::function<void(WorkerId, const worker::v1::TrainTask&, worker::v1::Trained&)> spoil;
  std::function<double(int64_t step)> validation_loss;
  std::string owner;        // Who gives the commands.
  OwnerLimits limits;       // From the next restart.
  double checked_loss = 0;  // Of the weights that are about to be exported.
  std::string valid_fingerprint = "valid";
  absl::Time now = absl::UnixEpoch();
  std::string fingerprint = "text";
  bool slow_disk = false;  // Snapshots that may be written in the background are.
  int64_t free_bytes = INT64_MAX;
  std::map<WorkerId, Worker> workers;
  std::map<WorkerId, Status> dismissals;
  std::vector<v1::Event> events;
  std::map<Path, store::v1::Manifest> disk;  // Committed folders.

 private:
  Worker NextWorker(const std::string& kind) const;
  void Disconnect(WorkerId id);
  void Deliver(const Send& send);
  FolderContents Scan(const OpenFolder& open);
  void CarryOut(Context& context);

  std::optional<Cluster> cluster_;
  MemoryStore store_;
  std::map<std::string, int64_t> saved_generations_;
  std::map<WorkerId, Worker> disconnected_;
  std::vector<std::pair<WorkerId, worker::v1::TaskId>> writing_;
  WorkerId last_worker_ = 0;
};

}  // namespace halfstep::coordinator
