#pragma once

#include <string>
#include <vector>

#include "coordinator/job/job_parts.h"

namespace halfstep::coordinator {

// One event's work on one job. It alone turns what the job's parts return into effects, and has the
// transitions that several parts make together. A Job makes one for each event, and gives it to
// that event's handler.
class Transaction {
 public:
  // `parts` and `context` must outlive this.
  Transaction(JobParts& parts, Context& context) : job(parts), context_(context) {}

  // The time of the event.
  absl::Time now() const { return context_.now; }
  // Who gave the command that is the event; empty if it is none.
  const std::string& caller() const { return context_.caller.name; }
  // The workers that the job has let go of in this event.
  const std::vector<WorkerId>& released() const { return released_; }

  // The workers that it has found in this event to be unfit for any job.
  const std::vector<WorkerId>& faulty() const { return faulty_; }

  // Adds an effect.
  void Emit(Effect effect) { context_.effects.push_back(std::move(effect)); }
  // Appends an event to the history. The result has its index and its time, and is good until the
  // next effect.
  const v1::Event& Note(v1::Event event);
  // Appends a warning to the history.
  void Warn(const std::string& message, v1::WarningKind kind = {});
  // Stores the progress record, as of the end of `task`.
  void MarkProgress(const worker::v1::TaskId& task);
  // Puts the job in a public state, with a line in the history if that is new.
  void Enter(v1::JobState state);
  // As the other Enter, with a reason.
  void Enter(const v1::StateEvent& state);

  // Sends `directive` to workers.
  void Direct(std::vector<WorkerId> to, worker::v1::Directive directive);
  // Gives `plan` the next task's name, and sends it to every rank along with any unsent decision.
  void StartTask(worker::v1::Plan plan);
  // Sends the unsent decision by itself, if there is one.
  void FlushDecision();
  // Tells workers that the job has nothing for them in the current generation.
  void SendRelease(std::vector<WorkerId> workers);

  // Takes a worker out of the job, which cuts short the open task if the worker had a rank.
  void RemoveMember(WorkerId worker);
  // Removes members, and tells them that the job is done with them.
  void Release(const std::vector<WorkerId>& workers);
  // Has a member go once that loses nothing. It is kept from this job, or if it `cordons`, from
  // all.
  void KeepOut(WorkerId worker, bool cordons);
  // Releases every member.
  void ReleaseAll();
  // Cuts short the open task, and makes the generation stale.
  void EndGeneration();
  // Durably stops counting on any replica, so that the job goes on from a checkpoint.
  void ForgetReplicas();

  // The job's state, which handlers change through the parts' own methods.
  JobParts& job;

 private:
  Context& context_;
  std::vector<WorkerId> released_;
  std::vector<WorkerId> faulty_;
};

// `text`, made safe to print and cut to the length that a reason or a warning may have.
std::string ReasonText(const std::string& text);

}  // namespace halfstep::coordinator
