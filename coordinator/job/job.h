#pragma once

#include <absl/functional/function_ref.h>

#include <string>
#include <vector>

#include "coordinator/job/transaction.h"

namespace halfstep::coordinator {

// One job, as the cluster drives it. Every event goes the same way:
//
// 1. A handler, from commands.h, members.h or their like, updates the job's parts.
// 2. The planner works out what to do next, and the job does it, until it must wait.
// 3. If the record to be stored has changed, the job saves it, ahead of all that it sends.
//
// So no handler decides what comes next, and none can forget to save.
class Job {
 public:
  // From a stored or a new `record`, which has its submit time.
  Job(store::v1::JobRecord record, worker::v1::ProgressRecord progress_record,
      const Sandbox& sandbox);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  // The record as of the last event. The API's view of the job is its `job`.
  const store::v1::JobRecord& record() const { return record_; }
  // The job as the API shows it.
  const v1::Job& view() const { return record_.job(); }
  // The job's state, to read.
  const JobParts& parts() const { return parts_; }
  // Whether it has succeeded, failed or been cancelled.
  bool ended() const { return parts_.lifecycle.state() == Lifecycle::State::kEnded; }
  // How many workers it could use now.
  int MaxWorkers() const;

  // Runs `handler` as an event.
  void Handle(Context& context, absl::FunctionRef<void(Transaction&)> handler);
  // As Handle, for a `handler` that returns false if it has changed nothing that the planner reads
  // or that is stored, as for most heartbeats and reports.
  void HandleIf(Context& context, absl::FunctionRef<bool(Transaction&)> handler);
  // Takes a message from the member `from`.
  void OnMessage(Context& context, WorkerId from, worker::v1::ConnectRequest message);
  // Takes the answer to a Commit, of a checkpoint or of an export.
  void OnCommitted(Context& context, const Status& status);
  // Says why the job is still in the queue, which only the scheduler knows.
  void ExplainWait(std::string reason);
  // The workers that the job has let go of since the last call.
  std::vector<WorkerId> TakeReleased() { return std::exchange(released_, {}); }
  // Those that it has found since the last call to be unfit for any job.
  std::vector<WorkerId> TakeFaulty() { return std::exchange(faulty_, {}); }

 private:
  // Does what the planner says, until the job must wait.
  void Advance(Transaction& tx);
  // What of the parts must outlast a crash, as bytes that differ whenever that does.
  std::string DurableBytes();
  // If that has changed, adds a SaveJob to the effects from `first_effect` on, ahead of all but
  // writes.
  void SaveIfChanged(Context& context, size_t first_effect);

  JobParts parts_;
  store::v1::JobRecord record_;
  store::v1::JobRecord scratch_;  // For DurableBytes, which reuses its memory.
  std::string saved_bytes_;
  std::vector<WorkerId> released_;
  std::vector<WorkerId> faulty_;
};

}  // namespace halfstep::coordinator
