#pragma once

#include <absl/time/time.h>

#include <algorithm>
#include <set>
#include <span>
#include <string>

namespace halfstep::coordinator {

// How long a job waits for workers that are likely to be on their way: the last holder of its
// weights, whose stream has broken, or the rest once a holder is back. They redial every second.
inline constexpr absl::Duration kRedialGrace = absl::Seconds(2);

// Owns the list of workers that a job has lost and expects back. While the job awaits any, it takes
// no other workers and starts no task, since those that come back may hold its only weights.
//
//   Idle -> AwaitingRejoin, and back once all have connected or the time is up
class RejoinWait {
 public:
  // Whether the state is AwaitingRejoin.
  bool awaiting() const { return !absent_.empty(); }
  // The names of the workers that are awaited.
  const std::multiset<std::string>& absent() const { return absent_; }

  // Awaits the workers of these names, and no others, for up to `grace`.
  void Begin(std::span<const std::string> names, absl::Duration grace) {
    absent_ = {names.begin(), names.end()};
    time_left_ = grace;
  }
  // Awaits one more worker. The wait for all then lasts at least `grace`.
  void Await(const std::string& name, absl::Duration grace) {
    absent_.insert(name);
    time_left_ = std::max(time_left_, grace);
  }
  // A worker of this name has connected. Returns whether it was awaited.
  bool OnConnected(const std::string& name) { return !absent_.extract(name).empty(); }
  // The job's weights are back, so the other workers get only the time to redial.
  void Shorten() { time_left_ = std::min(time_left_, kRedialGrace); }
  // Ends the wait now.
  void GiveUp() { *this = {}; }
  // Lets time pass, which may end the wait.
  void OnTick(absl::Duration elapsed) {
    time_left_ -= elapsed;
    if (time_left_ <= absl::ZeroDuration()) GiveUp();
  }

 private:
  std::multiset<std::string> absent_;
  absl::Duration time_left_;
};

}  // namespace halfstep::coordinator
