#include "common/process/process.h"

#include <absl/time/clock.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <utility>

namespace halfstep {
namespace {

// As exec takes them, with a null at the end.
std::vector<char*> PointersTo(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  return pointers;
}

// Adds this process's variables, but for those that `variables` has.
std::vector<std::string> WithInherited(const std::vector<std::string>& variables) {
  std::vector<std::string> all = variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view inherited = *entry;
    const std::string_view name = inherited.substr(0, inherited.find('=') + 1);
    if (std::ranges::none_of(variables,
                             [&](const std::string& own) { return own.starts_with(name); }))
      all.emplace_back(inherited);
  }
  return all;
}

void UnblockSignals() {
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
}

}  // namespace

Status ReplaceProcess(const Path& program, const std::vector<std::string>& arguments,
                      const std::vector<std::string>& variables) {
  std::vector<std::string> words = {program};
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<std::string> environment = WithInherited(variables);
  UnblockSignals();
  execve(program.c_str(), PointersTo(words).data(), PointersTo(environment).data());
  return ErrnoError(fmt::format("cannot run {}", program.string()));
}

StatusOr<Path> SiblingProgram(const std::string& name) {
  // The link is read and not followed, since a new build or install may have replaced its target.
  std::error_code error;
  const Path self = std::filesystem::read_symlink("/proc/self/exe", error);
  if (error) return ErrnoError("cannot read /proc/self/exe");
  return self.parent_path() / name;
}

StatusOr<Process> Process::Start(const Path& program, const std::vector<std::string>& arguments,
                                 const Path& log, const ProcessEnvironment& environment) {
  if (access(program.c_str(), X_OK) != 0)
    return ErrnoError(fmt::format("cannot run {}", program.string()));
  std::optional<File> output;
  if (!log.empty()) {
    HS_ASSIGN_OR_RETURN(output, File::OpenToAppend(log));
  }
  std::vector<std::string> words = {program};
  words.insert(words.end(), arguments.begin(), arguments.end());
  const std::vector<char*> pointers = PointersTo(words);
  std::vector<std::string> variables = WithInherited(environment.variables);
  const std::vector<char*> variable_pointers = PointersTo(variables);

  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return ErrnoError("cannot start a process");
  if (pid > 0) return Process(pid);
  // Other threads may have held locks at the fork, so only system calls from here on.
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (output) dup2(output->descriptor(), STDOUT_FILENO);
  if (output) dup2(output->descriptor(), STDERR_FILENO);
  if (environment.is_foreign) {
    UnblockSignals();
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  }
  if (getppid() == parent) execve(pointers.front(), pointers.data(), variable_pointers.data());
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

int Process::Wait() {
  for (;; absl::SleepFor(absl::Milliseconds(2))) {
    if (const std::optional<int> ended = Poll()) return *ended;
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
