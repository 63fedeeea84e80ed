#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "common/files.h"

namespace halfstep {

// Returns the path of the program `name` that was built or installed beside this program.
StatusOr<Path> SiblingProgram(const std::string& name);

// Describes `wait_status`, as in "exited with status 1" or "was killed by signal 9".
std::string EndingText(int wait_status);

// How a child's surroundings differ from its parent's.
struct ProcessEnvironment {
  std::vector<std::string> variables;  // Each as NAME=VALUE.
  // The child is not one of Halfstep's programs, so it gets no signal blocked and no input.
  bool is_foreign = false;
};

// Runs `program`, which is not one of Halfstep's, in place of this process. `variables` are added
// to the environment. Returns only if that fails.
Status ReplaceProcess(const Path& program, const std::vector<std::string>& arguments,
                      const std::vector<std::string>& variables);

// A child process that cannot outlive this object, nor this process, however that ends. The child
// has a process group of its own, so a Ctrl-C at the terminal reaches only the parent. The child
// also ends with the thread that started it.
class Process {
 public:
  // Runs `program` with `arguments`. The child appends its output to the file `log`, or shares the
  // parent's output if `log` is empty.
  static StatusOr<Process> Start(const Path& program, const std::vector<std::string>& arguments,
                                 const Path& log, const ProcessEnvironment& environment = {});

  Process(Process&& other) noexcept;
  Process& operator=(Process&& other) noexcept;
  ~Process() { Stop(); }

  pid_t pid() const { return pid_; }
  // Returns the child's wait status once the child has exited, without blocking.
  std::optional<int> Poll();
  // Waits for the child to exit, and returns its wait status.
  int Wait();
  // Sends the signal `number` to the child, unless the child has exited.
  void Signal(int number);
  // Asks the child to stop, kills the child if it has not within five seconds, and waits for it.
  void Stop();

 private:
  explicit Process(pid_t pid) : pid_(pid) {}

  pid_t pid_;
  std::optional<int> ended_;
};

}  // namespace halfstep
