#pragma once

#include <absl/time/clock.h>
#include <absl/time/time.h>

#include <algorithm>

namespace halfstep {

// Blocks the signals that ask a process to stop, so that AwaitStopSignal gets them: SIGINT,
// SIGTERM, SIGHUP, SIGQUIT, and those that are sent as notice: SIGUSR1, SIGUSR2, SIGXCPU, SIGALRM
// and SIGPWR. Also ignores SIGPIPE, which Gloo would otherwise die of when a peer does. Call this
// before any thread starts.
void CatchStopSignals();

// Returns the number of a stop signal that came before or within `timeout`, or 0. Each signal is
// returned once.
int AwaitStopSignal(absl::Duration timeout);

// Tells a request to stop from a demand to stop at once. One request often arrives as several
// signals, as when a terminal closes or `timeout` signals a process and then its group. So the only
// demand is a Ctrl-C that comes after the request has had time to settle.
class StopRequest {
 public:
  // Waits for a signal for up to `timeout`.
  void Await(absl::Duration timeout);
  // Requests a stop, as a signal would.
  void Make() { time_ = std::min(time_, absl::Now()); }

  // Returns whether a stop has been requested.
  bool made() const { return time_ != absl::InfiniteFuture(); }
  // Returns whether a Ctrl-C would now count as a demand to stop at once.
  bool settled() const { return settled_; }
  // Returns whether a stop at once has been demanded.
  bool demands() const { return demands_; }

 private:
  absl::Time time_ = absl::InfiniteFuture();
  bool settled_ = false;
  bool demands_ = false;
};

}  // namespace halfstep
