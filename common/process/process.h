#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "common/files.h"

namespace halfstep {

// The program of this name that was built or installed beside this one.
StatusOr<Path> SiblingProgram(const std::string& name);

// "exited with status 1"
std::string EndingText(int wait_status);

// A child process that cannot outlive this object, nor this process, however that ends. It has a
// process group of its own, so a Ctrl-C at the terminal reaches only us. For the main thread.
class Process {
 public:
  // Appends the child's output to `log`, or with none leaves it with ours.
  static StatusOr<Process> Start(const Path& program, const std::vector<std::string>& arguments,
                                 const Path& log);

  Process(Process&& other) noexcept;
  Process& operator=(Process&& other) noexcept;
  // Asks the child to stop, and kills it if it has not within a few seconds.
  ~Process();

  pid_t pid() const { return pid_; }
  // Its wait status, once it has ended.
  std::optional<int> Poll();
  void Signal(int number);

 private:
  explicit Process(pid_t pid) : pid_(pid) {}

  pid_t pid_;
  std::optional<int> ended_;
};

}  // namespace halfstep
