#include "common/process/process.h"

#include <absl/time/clock.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <utility>

namespace halfstep {

StatusOr<Path> SiblingProgram(const std::string& name) {
  HS_ASSIGN_OR_RETURN(const Path self, RealPath("/proc/self/exe"));
  return self.parent_path() / name;
}

StatusOr<Process> Process::Start(const Path& program, const std::vector<std::string>& arguments,
                                 const Path& log) {
  if (access(program.c_str(), X_OK) != 0)
    return ErrnoError(fmt::format("cannot run {}", program.string()));
  std::optional<File> output;
  if (!log.empty()) {
    HS_ASSIGN_OR_RETURN(output, File::OpenToAppend(log));
  }
  std::vector<std::string> words = {program};
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);

  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return ErrnoError("cannot start a process");
  if (pid > 0) return Process(pid);
  // Other threads may have held locks at the fork, so only system calls from here on.
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (output) dup2(output->descriptor(), STDOUT_FILENO);
  if (output) dup2(output->descriptor(), STDERR_FILENO);
  if (getppid() == parent) execv(pointers.front(), pointers.data());
  _exit(127);
}

Process::Process(Process&& other) noexcept
    : pid_(std::exchange(other.pid_, 0)), ended_(other.ended_) {}

Process& Process::operator=(Process&& other) noexcept {
  std::swap(pid_, other.pid_);
  std::swap(ended_, other.ended_);
  return *this;
}

void Process::Stop() {
  if (pid_ == 0 || Poll()) return;
  kill(pid_, SIGTERM);
  kill(pid_, SIGCONT);
  const absl::Time deadline = absl::Now() + absl::Seconds(5);
  while (!Poll()) {
    if (absl::Now() > deadline) kill(pid_, SIGKILL);
    absl::SleepFor(absl::Milliseconds(2));
  }
}

void Process::Signal(int number) {
  if (!Poll()) kill(pid_, number);
}

std::string EndingText(int wait_status) {
  return WIFSIGNALED(wait_status) ? fmt::format("was killed by signal {}", WTERMSIG(wait_status))
                                  : fmt::format("exited with status {}", WEXITSTATUS(wait_status));
}

std::optional<int> Process::Poll() {
  if (int status = 0; !ended_ && waitpid(pid_, &status, WNOHANG) != 0) ended_ = status;
  return ended_;
}

}  // namespace halfstep
