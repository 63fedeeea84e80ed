#pragma once

#include <absl/time/time.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/process/process.h"

namespace halfstep {

// How long a Supervisor waits before it restarts a child. The delay starts at `min` and doubles
// with each exit, up to `max`. A child that ran for longer than `max` starts from `min` again.
struct RestartBackoff {
  absl::Duration min;
  absl::Duration max;
};

// Owns child processes, and restarts those that exit. Children are numbered from 0 in the order in
// which they were added, and end with the Supervisor. Call it only from the main thread.
class Supervisor {
 public:
  // Starts one child, and may wait until the child is ready. `is_retry` is true if the call just
  // before this one failed.
  using Launcher = std::function<StatusOr<Process>(bool is_retry)>;

  // One exit of one child.
  struct Exit {
    size_t child = 0;
    int wait_status = 0;
    absl::Duration restart_delay;
  };

  // What one call of Poll found and did.
  struct Report {
    std::vector<Exit> exited;     // Each exit is listed once, when it is first seen.
    std::vector<Exit> restarted;  // The exits after which a child now runs again.
    Status failure;               // Why a child could not be restarted. The next Poll tries again.
  };

  // With the default `backoff`, a child is restarted by the Poll that sees it exit.
  explicit Supervisor(RestartBackoff backoff = {}) : backoff_(backoff) {}

  // Starts a child with `launch`, and keeps `launch` for restarts. Adds no child if `launch` fails.
  Status Add(Launcher launch);
  // Restarts each child that has exited and whose delay is over. A launch that fails is tried five
  // times, for which Poll blocks two seconds.
  Report Poll();

  // Returns the number of children, running or not.
  size_t size() const { return children_.size(); }
  // Returns the id of the latest process of `child`.
  pid_t pid(size_t child) const { return children_[child].process.pid(); }
  // Returns whether the latest process of `child` has yet to exit.
  bool IsRunning(size_t child) { return !children_[child].process.Poll(); }
  // Returns the wait status of the latest process of `child`, if that has exited.
  std::optional<int> WaitStatus(size_t child) { return children_[child].process.Poll(); }
  // Returns whether any child is running.
  bool AnyIsRunning();
  // Stops `child` and waits for its exit. A later Poll would restart it.
  void Stop(size_t child) { children_[child].process.Stop(); }
  // Sends the signal `number` to each child that is running.
  void SignalAll(int number);

 private:
  struct Child {
    Launcher launch;
    Process process;
    absl::Time started;
    absl::Duration delay;
    std::optional<absl::Time> restart_time;  // Set from an exit until the restart.
  };

  static Status Restart(Child& child);

  RestartBackoff backoff_;
  std::vector<Child> children_;
};

// Runs a copy of this program for each list in `arguments`, and restarts any copy that exits.
// Passes stop signals on, and then returns when all copies have gone. Fails if a copy refuses its
// arguments. Call CatchStopSignals first.
Status SuperviseCopies(const std::vector<std::vector<std::string>>& arguments);

}  // namespace halfstep
