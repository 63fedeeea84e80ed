#pragma once

#include <optional>

#include "common/status.h"
#include "coordinator/training/fault_policy.h"
#include "coordinator/training/loss_scaler.h"

namespace halfstep::coordinator {

// Under a policy that only counts overflows, a job fails after this many attempts that neither
// apply a step nor bring its scale down.
inline constexpr int64_t kMaxStalledAttempts = 50;

// The course of one job's training: what to try next, and what to make of it. It knows nothing of
// workers, so no change among them can alter it.
class Training {
 public:
  struct Judgement {
    v1::AttemptEvent attempt;
    worker::v1::Decision decision;
    std::optional<v1::StatisticsEvent> statistics;
    bool changed_setbacks = false;

    bool scale_helps = false;
    bool blames_worker = false;         // The attempt's rank had the fault again, on other samples.
    std::optional<int32_t> micro_size;  // For the spec, from the next attempt on.
    bool recomputes = false;            // Likewise.
    std::string gives_up;               // Why, if the verdict is to fail.
    bool doubts_weights = false;        // It gives up on the weights, and not on its settings.
  };

  // From the start, or from a checkpoint. Attempts go on above `highest_attempt`, so that no number
  // is used twice after a rollback. `spec` is resolved. It and `setbacks` must outlive this.
  Training(const v1::JobSpec& spec, store::v1::Setbacks& setbacks,
           const store::v1::Manifest* checkpoint, int64_t highest_attempt);
  // From where another left off, under the same spec, which may be in the middle of a batch.
  Training(const v1::JobSpec& spec, store::v1::Setbacks& setbacks, store::v1::TrainingState state);
  Training(const Training&) = delete;
  Training& operator=(const Training&) = delete;

  const store::v1::TrainingState& state() const { return state_; }
  // For a job in epochs, known after UseData.
  int64_t total_steps() const { return total_steps_; }
  bool complete() const { return state_.step() >= total_steps_ || out_of_patience(); }
  bool validation_owed() const;
  bool sample_owed() const;
  // Of the mean of the last checkpoints, once it is complete.
  bool averaged_validation_owed() const;
  // Whether one has come due after the step `since`, so that one which was cut short is still owed.
  bool checkpoint_due(int64_t since) const;
  // Whether the job's interval, or its end, asks for a checkpoint at this step.
  bool IsScheduledCheckpoint(int64_t step) const;
  // Whether the job's result may be made from this very step's checkpoint, so that no later one
  // can stand in for it.
  bool step_must_be_kept() const;
  bool out_of_patience() const;
  bool rollback_owed() const { return state_.trouble().owes_rollback(); }

  // Refuses text other than what the cursor has been moving through, and another model. Only the
  // first worker to load a checkpoint may bring other validation data. It adds to `notes` what the
  // user should know of.
  Status UseData(const worker::v1::Formed& formed, std::vector<std::string>& notes);
  // If early stopping by the loss is new since `checkpoint`, the score to beat is that of `best`,
  // an earlier checkpoint that was validated on the same data.
  void InheritBest(const store::v1::Manifest& checkpoint, const store::v1::TrainingState& best);
  // Ranks have been dealt anew.
  void ForgetRanks() {
    if (state_.has_trouble()) state_.mutable_trouble()->clear_suspect_rank();
  }

  // These change nothing, so a task that is cut short is planned again just as it was.
  worker::v1::TrainTask NextAttempt() const;
  worker::v1::EvaluateTask NextValidation() const;
  worker::v1::SampleTask NextSample() const;

  // These take one report from each rank, in order.
  Judgement Judge(Reports reports);
  // `averaged` is the number of checkpoints whose mean was scored, or 0.
  v1::ValidationEvent Validate(Reports reports, int averaged = 0);
  v1::SampleEvent Sample(Reports reports);
  void SkipSample() { state_.set_sampled_step(state_.step()); }

  // Records a rollback in the setbacks. This object is of no use afterwards.
  v1::RollbackEvent RollBack(const std::set<int64_t>& checkpoints) {
    return ladder_.RollBack(checkpoints, spec_);
  }

 private:
  const Recipe& NextRecipe() const;
  bool ScalesWire() const;
  // Whether a section's interval, or the job, has ended in the steps after `since` up to `step`.
  template <typename Section>
  bool Due(const Section& section, int64_t since, int64_t step) const;
  void TrackBest(v1::ValidationEvent& validation);
  void ForgetBest();
  void AdoptDataRules(const worker::v1::Formed& formed, std::vector<std::string>& notes);
  Status CheckInputs(const worker::v1::Formed& formed) const;

  // training_verdicts.cc.
  // The part of an attempt's line in the history that does not depend on its verdict.
  v1::AttemptEvent Describe(const worker::v1::TrainTask& task, Reports reports) const;
  v1::Verdict Accept(Reports reports, Judgement& judgement);
  v1::Verdict Reject(Reports reports, const Diagnosis& diagnosis, Judgement& judgement);
  v1::Verdict Shrink(Judgement& judgement) const;
  v1::Verdict Escalate(const Diagnosis& diagnosis, Judgement& judgement);
  void MoveOn(const worker::v1::TrainTask& task, Judgement& judgement);

  const v1::JobSpec& spec_;
  const LossScaler scaler_;
  const LossScaler wire_scaler_;
  store::v1::TrainingState state_;
  FaultPolicy ladder_;
  int64_t total_steps_;
  double steps_per_epoch_ = 1;
  bool awaits_first_load_ = false;
};

}  // namespace halfstep::coordinator
