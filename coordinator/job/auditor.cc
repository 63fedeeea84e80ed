#include "coordinator/job/auditor.h"

#include <algorithm>
#include <cmath>

namespace halfstep::coordinator {

void Auditor::Adjust(const v1::JobSpec& spec, int dp_size, worker::v1::TrainTask& task) {
  own_rotation_ = task.rotation();
  const int64_t interval = spec.workers().audit_every_steps();
  const bool is_scheduled = dp_size > 1 && interval > 0 && task.step() % interval == 0 &&
                            task.step() != audited_step_ && task.step() >= rests_until_ &&
                            task.drills().empty();
  if (rounds_.empty()) {
    if (is_scheduled && task.step() == doubted_step_) return task.set_rotation(own_rotation_ + 1);
    return task.set_is_spot_check(is_scheduled);
  }

  // Up to three workers have each share in turn, twice. The attempt's own deal comes last, and also
  // as soon as two deals agree.
  const int deals = std::min(dp_size, 3);
  const auto uses = [&](int shift) {
    return std::ranges::count(rounds_, own_rotation_ + shift, &AuditRound::rotation);
  };
  const bool is_confirmed =
      uses(0) < std::ssize(rounds_) && CompareRounds(rounds_, dp_size).agrees();
  int shift = is_confirmed ? 0 : deals - 1;
  while (shift > 0 && uses(shift) >= kAuditRounds / deals) --shift;
  task.set_rotation(own_rotation_ + shift);
  task.set_wants_parameter_norms(suspects_spike_ || task.wants_parameter_norms());
  task.set_wants_locations(suspects_spike_);
}

std::optional<AuditFinding> Auditor::OnRound(const worker::v1::TrainTask& task, Reports reports,
                                             int dp_size, bool is_spike) {
  rounds_.push_back(AuditRound::Of(reports, dp_size, task.rotation()));
  suspects_spike_ |= is_spike;
  const bool has_own_deal = !Redeals(task);
  const double lopsidedness = Lopsidedness(rounds_.back(), dp_size);
  if (rounds_.size() == 1) {
    if (!has_own_deal || is_spike || lopsidedness > usual_lopsidedness_) return std::nullopt;
    usual_lopsidedness_ = std::lerp(usual_lopsidedness_, kLeastLopsidedness, 1e-3);
    Abandon();
    return AuditFinding();
  }
  AuditFinding finding = CompareRounds(rounds_, dp_size);
  if (!has_own_deal || (!finding.agrees() && std::ssize(rounds_) < kAuditRounds))
    return std::nullopt;
  audited_step_ = task.step();
  finding.is_blatant = lopsidedness > 2 * usual_lopsidedness_;
  // Data whose gradients vary widely must not have most of its steps done three times.
  if (!is_spike && finding.outvoted.empty())
    usual_lopsidedness_ = std::max(usual_lopsidedness_, 1.2 * lopsidedness);
  Abandon();
  return finding;
}

void Auditor::Abandon() {
  rounds_.clear();
  suspects_spike_ = false;
}

}  // namespace halfstep::coordinator
