#pragma once

#include <absl/time/clock.h>
#include <absl/time/time.h>

#include <algorithm>

namespace halfstep {

// Holds the signals that ask a process to stop, for AwaitStopSignal: SIGINT, SIGTERM, SIGHUP,
// SIGQUIT, and those that are sent as notice: SIGUSR1, SIGUSR2, SIGXCPU, SIGALRM and SIGPWR. It
// also ignores SIGPIPE, which Gloo would otherwise die of when a peer does. Call it before any
// thread starts.
void CatchStopSignals();

// The number of a stop signal that came before or within `timeout`, or 0. Each is returned once.
int AwaitStopSignal(absl::Duration timeout);

// Tells a request to stop from a demand to stop at once. One request often arrives as several
// signals, as when a terminal closes or `timeout` signals a process and then its group. So the only
// demand is a Ctrl-C that comes after the request has had time to settle.
class StopRequest {
 public:
  // Waits for a signal for up to `timeout`.
  void Await(absl::Duration timeout);
  // As if a signal had come.
  void Make() { time_ = std::min(time_, absl::Now()); }

  bool made() const { return time_ != absl::InfiniteFuture(); }
  // Whether a Ctrl-C would now count as a demand.
  bool settled() const { return settled_; }
  bool demands() const { return demands_; }

 private:
  absl::Time time_ = absl::InfiniteFuture();
  bool settled_ = false;
  bool demands_ = false;
};

}  // namespace halfstep
