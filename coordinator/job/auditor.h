#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "coordinator/training/audit.h"

namespace halfstep::coordinator {

// Owns the audit under way: repeats of one attempt's work, with the shares moved among the workers.
// An attempt is audited when it is a spike, when one rank's gradient dwarfs its peers', and when a
// spot check fails. In a spot check, at workers.audit_every_steps, every rank computes the step's
// first micro-batch.
//
// Repeats are not attempts. They change no training state, and the round that is judged is dealt
// as the attempt would be without an audit. So none of this is stored, and a new generation or a
// crash only starts the audit again.
class Auditor {
 public:
  // Whether the attempt under way has had a round.
  bool is_repeating() const { return !rounds_.empty(); }
  // Whether the attempt under way has looked like a spike.
  bool suspects_spike() const { return suspects_spike_; }
  // Whether `task`, which Adjust last saw, has another deal than the attempt's own.
  bool Redeals(const worker::v1::TrainTask& task) const { return task.rotation() != own_rotation_; }

  // Makes `task`, as PlanAttempt gave it, that of the next round.
  void Adjust(const v1::JobSpec& spec, int dp_size, worker::v1::TrainTask& task);
  // Takes the reports on a spot check. The attempt follows it, and is audited unless it passed.
  void OnSpotCheck(const worker::v1::TrainTask& task, Reports reports, int dp_size) {
    (PassesSpotCheck(reports, dp_size) ? audited_step_ : doubted_step_) = task.step();
  }
  // Takes a round that had no fault. Returns nothing if another round is needed. Otherwise the
  // audit, if there was one, is over, and the attempt is to be judged by this round.
  std::optional<AuditFinding> OnRound(const worker::v1::TrainTask& task, Reports reports,
                                      int dp_size, bool is_spike);
  // Puts off the spot checks after `step`, whose workers will differ again. The audit that follows
  // each takes many rounds, so this keeps their share of the time small.
  void Rest(const v1::JobSpec& spec, int64_t step) {
    rests_until_ = step + kAuditRounds * spec.workers().audit_every_steps();
  }
  // Gives up the audit under way.
  void Abandon();
  // Whether this is the first call, which is when to tell that the workers' results are noisy.
  bool IsFirstNoise() { return !std::exchange(told_of_noise_, true); }

 private:
  // Ordinary batches are seldom more lopsided than this.
  static constexpr double kLeastLopsidedness = 3;

  std::vector<AuditRound> rounds_;
  int own_rotation_ = 0;  // That the attempt has without an audit.
  bool suspects_spike_ = false;
  int64_t audited_step_ = 0;  // The last that had an audit, or passed a spot check.
  int64_t doubted_step_ = 0;  // The last that failed a spot check.
  int64_t rests_until_ = 0;   // The step before which no spot check is done.
  double usual_lopsidedness_ = kLeastLopsidedness;
  bool told_of_noise_ = false;
};

}  // namespace halfstep::coordinator
