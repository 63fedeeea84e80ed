#pragma once

#include <absl/time/time.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/status.h"
#include "halfstep/worker/v1/messages.pb.h"

namespace halfstep::coordinator {

// A task that every rank has reported on, or that one of them has failed.
struct TaskOutcome {
  worker::v1::Plan plan;
  absl::Duration elapsed;
  std::vector<worker::v1::Report> reports;  // By rank.
  Status error;                             // The first that a rank reported.
  int error_rank = 0;                       // The rank that reported it.
  // The task ended with an error that other ranks may be waiting on, so the generation is over.
  bool cut_short = false;
  // The task formed a generation in which some ranks were to copy the state from others.
  bool copies_from_peers = false;
};

// Owns the task that a job's ranks are doing, their reports on it, and the decision on the last
// attempt until that is sent.
//
//   Idle -> Collecting -> Idle, or after an attempt: Collecting -> Idle -> Decided -> Collecting or
//   Idle
//
// Invariants: one task is open at a time. A report that is stale or repeated changes nothing. A
// decision is sent within the event that made it, so no event ends in Decided.
class Barrier {
 public:
  enum class State : uint8_t { kIdle, kCollecting, kDecided };

  explicit Barrier(const std::string& job_id) { task_.set_job_id(job_id); }
  // An error that names the invariant, if one is broken. Call it between events.
  Status CheckInvariants() const;

  State state() const;
  // The last task that was opened. Its generation is 0 until this coordinator has formed one.
  const worker::v1::TaskId& task() const { return task_; }
  // The name that the next task of this generation will have.
  worker::v1::TaskId NextTask() const { return TaskOf(task_.generation(), task_.sequence() + 1); }
  // The name of a task of this job.
  worker::v1::TaskId TaskOf(int64_t generation, int64_t sequence) const;
  // Whether the task that it is collecting reports on is an attempt.
  bool collects_attempt() const { return open_ && open_->plan.has_train(); }
  // Whether it is an attempt or a validation, which a new generation can simply do again.
  bool collects_passes() const {
    return collects_attempt() || (open_ && open_->plan.has_evaluate());
  }
  // While it is collecting: whether `rank` has reported.
  bool HasReported(int rank) const { return open_->reports[rank].has_task(); }

  // Starts to collect the reports of `ranks` workers on `plan`, whose id is set.
  void Open(absl::Time now, const worker::v1::Plan& plan, int ranks,
            bool copies_from_peers = false);
  // Takes the report of `rank`, which is the worker `name`. Returns the outcome if the task has
  // ended.
  std::optional<TaskOutcome> OnReport(absl::Time now, int rank, const std::string& name,
                                      worker::v1::Report report);
  // Whether OnReport would take a report on `task` from `rank`.
  bool Expects(int rank, const worker::v1::TaskId& task) const;
  // Gives up the open task, if there is one.
  void CutShort() { open_.reset(); }

  // Holds a decision, with the record that it leads to, so that it can travel with the next plan.
  void Decide(worker::v1::Decision decision, const worker::v1::ProgressRecord& record);
  // A directive with the decision that is held, which is then no longer held. Empty if none is.
  worker::v1::Directive TakeDecision();

 private:
  worker::v1::TaskId task_;
  std::optional<TaskOutcome> open_;
  absl::Time start_;
  int missing_ = 0;
  worker::v1::Directive unsent_;
};

}  // namespace halfstep::coordinator
