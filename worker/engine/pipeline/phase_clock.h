#pragma once

#include <array>
#include <vector>

#include "halfstep/worker/v1/messages.pb.h"
#include "kernels/device.h"

namespace halfstep {

// Splits a device's time among the phases of a step, and never waits for it.
class PhaseClock {
 public:
  enum Phase : uint8_t { kForward, kBackward, kReduce, kUpdate, kOther };

  explicit PhaseClock(Device& device) : device_(device), operations_(device.operations()) {}

  // Counts the device's time from here on towards `phase`. Time in kOther is not reported.
  void Enter(Phase phase) {
    static constexpr std::array<const char*, kOther + 1> kNames = {"forward", "backward", "reduce",
                                                                   "update", nullptr};
    device_.backend().Label(kNames[phase]);
    // Each mark is an object of the driver's. Further micro-batches all count as backward.
    constexpr size_t kMaxMarks = KernelClock::kFirstMark / 4;
    if (phases_.size() >= kMaxMarks && phase <= kReduce && phases_.back() == kBackward) return;
    device_.backend().MarkTime(phases_.size());
    phases_.push_back(phase);
  }

  // Returns each phase's time since the last Take, and the operations since BeginAttempt. The
  // caller must have waited for the device.
  worker::v1::StepTimings Take() {
    std::array<double, kOther> seconds{};
    for (size_t mark = 1; mark < phases_.size(); ++mark) {
      if (phases_[mark - 1] != kOther)
        seconds[phases_[mark - 1]] += device_.backend().SecondsBetween(mark - 1, mark);
    }
    phases_.clear();
    worker::v1::StepTimings timings;
    timings.set_forward_seconds(seconds[kForward]);
    timings.set_backward_seconds(seconds[kBackward]);
    timings.set_reduce_seconds(seconds[kReduce]);
    timings.set_update_seconds(seconds[kUpdate]);
    timings.set_operations(device_.operations() - operations_);
    return timings;
  }

  // Restarts the count of floating-point operations.
  void BeginAttempt() { operations_ = device_.operations(); }

 private:
  Device& device_;
  std::vector<Phase> phases_;  // That which begins at each mark.
  double operations_;
};

}  // namespace halfstep
