#pragma once

#include <absl/time/time.h>

#include <functional>
#include <string>
#include <vector>

#include "common/files.h"

namespace halfstep::coordinator {

// Runs rclone, at a low priority, with the configuration and the variables that this process has.
// Each call blocks. Any thread may call.
class Rclone {
 public:
  // `scratch` is a folder for rclone's output. `is_wanted` is asked a few times a second, and a
  // call ends with kCancelled once that returns false.
  Rclone(Path scratch, std::function<bool()> is_wanted)
      : scratch_(std::move(scratch)), is_wanted_(std::move(is_wanted)) {}

  // Runs a command that moves data, and gives up only when the store has stopped answering. Returns
  // what it printed, or kNotFound if its source is missing.
  StatusOr<std::string> Transfer(std::vector<std::string> arguments) const {
    return Run(std::move(arguments), absl::InfiniteDuration());
  }
  // As Transfer, for a command that must be done within `patience`.
  StatusOr<std::string> Run(std::vector<std::string> arguments, absl::Duration patience) const;
  // Returns the names in `folder`, those of folders with a slash at the end; none if it is missing.
  StatusOr<std::vector<std::string>> List(const std::string& folder, absl::Duration patience) const;
  // Refuses any of `paths` whose remote is not configured. It asks no store.
  Status CheckRemotes(const std::vector<std::string>& paths) const;

 private:
  const Path scratch_;
  const std::function<bool()> is_wanted_;
};

// Returns the rclone path of `relative` under `root`.
std::string JoinRemote(const std::string& root, const std::string& relative);

}  // namespace halfstep::coordinator
