#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/job/tracked.h"
#include "coordinator/training/step_judge.h"
#include "halfstep/v1/job_service.pb.h"

namespace halfstep::coordinator {

// Lines for people, one for each key that a command changes: "optimizer.lr: 0.001 -> 0.0005".
using Changes = std::vector<std::string>;

// Owns a job's resolved spec, with any change to it that is under way.
//
//   Confirmed -> Pending -> Trial -> Confirmed
//
// Only workers can check some settings, so a new spec is on trial until a generation has formed
// under it. If the job fails before that, it falls back on the last spec that worked.
//
// Invariant: the spec, the pending spec and the fallback are all resolved.
class Settings {
 public:
  enum class State : uint8_t {
    kConfirmed,
    kPending,  // A change waits for the steps so far to be in a checkpoint.
    kTrial,    // The spec has changed, and workers have yet to load it.
  };

  // Takes its part of a stored or a new record.
  explicit Settings(const store::v1::JobRecord& record);
  // Overwrites its part of `record`.
  void WriteTo(store::v1::JobRecord& record) const;
  // A count that rises whenever what WriteTo writes may have changed.
  int64_t edits() const { return stored_.edits(); }

  State state() const;
  // The spec that workers are given, with what the job has chosen for itself filled in.
  const v1::JobSpec& spec() const { return stored_->spec; }

  // Checks a `halfstep set`, and makes it pending if it changes anything. The job has come to
  // `reached_step`, and its newest checkpoint is at `saved_step`.
  StatusOr<Changes> Propose(const v1::Amendment& amendment, int64_t reached_step,
                            int64_t saved_step, const std::string& by = "");
  // Who gave the latest `halfstep set`.
  const std::string& pending_by() const { return stored_->pending_by; }
  // Puts the pending spec on trial, or drops it if the checkpoint at `saved_step` refuses it.
  StatusOr<Changes> ApplyPending(int64_t saved_step);
  // Forgets the pending spec.
  void DropPending() { stored_.Edit().pending.reset(); }
  // Checks the spec of a resume from the checkpoint at `from_step`, or from the start if that is 0,
  // and takes it. It is on trial if the job `has_checkpoint` to lose. `check` may refuse it too.
  StatusOr<Changes> Resume(const v1::ResumeJobRequest& request, int64_t from_step,
                           bool has_checkpoint,
                           absl::FunctionRef<Status(const v1::JobSpec&)> check);
  // Ends a trial, since a generation has formed.
  void Confirm() { stored_.Edit().fallback.reset(); }
  struct Reversal {
    Changes dropped;       // What the trial had changed.
    bool goes_on = false;  // The job trains on, as it does after a `set`.
  };
  // Ends a trial by going back to the earlier spec. With no trial it does nothing.
  Reversal FallBack();

  // Takes over the choices that were made before `checkpoint`, or refuses to go on from it.
  Status CarryOnFrom(const store::v1::Manifest& checkpoint);
  // Fills in what the spec leaves open, from the reports on a FormTask. A micro-batch that the job
  // chose is lowered until every worker has work and it fits their memory.
  Status FitToWorkers(Reports reports);
  // Makes the change by which `judgement` saves memory, and returns it in words.
  std::string SaveMemory(const Judgement& judgement);

  // Set after an evaluation has run out of memory: the most samples that one takes at once.
  std::optional<int32_t> evaluation_limit() const { return evaluation_limit_; }
  // Sets that limit, or lifts it.
  void LimitEvaluation(std::optional<int32_t> samples) { evaluation_limit_ = samples; }

 private:
  struct Stored {
    v1::JobSpec spec;
    std::optional<v1::JobSpec> pending;
    std::string pending_by;
    std::optional<store::v1::Fallback> fallback;
    bool chooses_micro_size = false;
  };

  void Replace(v1::JobSpec next, bool goes_on, bool has_checkpoint);

  Tracked<Stored> stored_;
  std::optional<int32_t> evaluation_limit_;
};

}  // namespace halfstep::coordinator
