#include "worker/supervisor.h"

#include <absl/time/clock.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "common/process/log.h"
#include "common/process/process.h"
#include "common/process/signals.h"

namespace halfstep {
namespace {

constexpr absl::Duration kMinDelay = absl::Milliseconds(100);
constexpr absl::Duration kMaxDelay = absl::Seconds(30);

struct Child {
  std::optional<Process> process;
  absl::Time start = absl::InfinitePast();  // When it began, or is to.
  absl::Duration delay;
};

Status Revive(const Path& program, const std::vector<std::string>& arguments, size_t number,
              Child& child) {
  if (const std::optional<int> ended = child.process ? child.process->Poll() : std::nullopt) {
    if (WIFEXITED(*ended) && WEXITSTATUS(*ended) == 2)
      return Invalid("process {} refused its flags", number);
    child.process.reset();
    child.delay = absl::Now() - child.start > kMaxDelay
                      ? kMinDelay
                      : std::clamp(2 * child.delay, kMinDelay, kMaxDelay);
    child.start = absl::Now() + child.delay;
    Log(Severity::kWarning, "process {} {}; starting it again in {}", number, EndingText(*ended),
        absl::FormatDuration(child.delay));
  }
  if (child.process || absl::Now() < child.start) return OkStatus();
  HS_ASSIGN_OR_RETURN(child.process, Process::Start(program, arguments, {}));
  child.start = absl::Now();
  return OkStatus();
}

}  // namespace

Status Supervise(const std::vector<std::vector<std::string>>& workers) {
  HS_ASSIGN_OR_RETURN(const Path program, RealPath("/proc/self/exe"));
  std::vector<Child> children(workers.size());
  const auto is_running = [](Child& child) { return child.process && !child.process->Poll(); };
  for (bool stopping = false; !stopping || std::ranges::any_of(children, is_running);) {
    for (size_t i = 0; i < children.size() && !stopping; ++i)
      HS_RETURN_IF_ERROR(Revive(program, workers[i], i, children[i]));
    const int number = AwaitStopSignal(absl::Milliseconds(50));
    if (number == 0) continue;
    stopping = true;
    for (Child& child : children) {
      if (child.process) child.process->Signal(number);
    }
  }
  return OkStatus();
}

}  // namespace halfstep
