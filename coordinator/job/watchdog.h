#pragma once

#include <absl/time/time.h>

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>

#include "coordinator/effects.h"

namespace halfstep::coordinator {

// Notices a job that gets nowhere: its workers' heartbeats show no work, or its generations keep
// ending before a step does.
class Watchdog {
 public:
  // Notes a member's heartbeat. One whose activity has changed shows progress.
  void OnHeartbeat(WorkerId from, const worker::v1::Heartbeat& heartbeat) {
    Pulse& pulse = pulses_[from];
    if (pulse.activity != heartbeat.activity()) OnProgress();
    pulse = {heartbeat.activity(), heartbeat.waiting()};
  }
  // Forgets a worker that is no longer a member.
  void Forget(WorkerId worker) { pulses_.erase(worker); }
  // Whether the worker last said that it waits for its peers, and so is not what holds them up.
  bool IsWaiting(WorkerId worker) const {
    const auto pulse = pulses_.find(worker);
    return pulse != pulses_.end() && pulse->second.waiting;
  }

  // A task has begun, or a rank has reported on one.
  void OnProgress() { idle_ = {}; }
  // Lets time pass. Returns how long there has been no progress, if that is over the patience. The
  // patience is `stall_seconds`, doubled by each stall, so that a task which is merely slow ends.
  std::optional<absl::Duration> OnTick(absl::Duration elapsed, double stall_seconds) {
    idle_ += elapsed;
    if (idle_ <= absl::Seconds(std::ldexp(stall_seconds, stalls_))) return std::nullopt;
    return idle_;
  }
  // Counts a stall of a task. Returns whether it is the first since an attempt ended.
  bool CountStall() { return ++stalls_ == 1; }

  // Counts a new generation. Returns whether too many have come without a step, for a job that has
  // had `workers`. Each worker may cost two: one when a peer finds it gone, and one when we do.
  bool CountGeneration(int64_t workers) { return ++generations_ > 10 + 2 * workers; }
  // Whether an attempt has ended in the current generation.
  bool has_stepped() const { return generations_ == 0; }
  // Counts that the worker `name` was dropped for its silence.
  void CountPause(const std::string& name) { ++pauses_[name]; }
  // Whether that has happened so often that such silences must be its habit.
  bool PausesOften(const std::string& name) const {
    return pauses_.contains(name) && pauses_.at(name) >= 2;
  }
  // Starts the count of generations again, since the job is trying something new.
  void ForgiveGenerations() { generations_ = 0; }
  // Starts both counts again, since an attempt has ended or the job has stopped.
  void ForgiveAll() { generations_ = stalls_ = 0; }

 private:
  struct Pulse {
    int64_t activity = 0;
    bool waiting = false;
  };

  std::unordered_map<WorkerId, Pulse> pulses_;
  std::unordered_map<std::string, int> pauses_;
  absl::Duration idle_;
  int stalls_ = 0;
  int64_t generations_ = 0;
};

}  // namespace halfstep::coordinator
