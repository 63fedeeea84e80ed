#include "common/process/supervisor.h"

#include <absl/time/clock.h>
#include <sys/wait.h>

#include <algorithm>
#include <utility>

#include "common/process/log.h"
#include "common/process/signals.h"

namespace halfstep {

Status Supervisor::Add(Launcher launch) {
  HS_ASSIGN_OR_RETURN(Process process, launch(/*is_retry=*/false));
  children_.push_back({std::move(launch), std::move(process), absl::Now()});
  return OkStatus();
}

Supervisor::Report Supervisor::Poll() {
  Report report;
  for (size_t i = 0; i < children_.size(); ++i) {
    Child& child = children_[i];
    const std::optional<int> wait_status = child.process.Poll();
    if (!wait_status) continue;
    if (!child.restart_time) {
      child.delay = absl::Now() - child.started > backoff_.max
                        ? backoff_.min
                        : std::clamp(2 * child.delay, backoff_.min, backoff_.max);
      child.restart_time = absl::Now() + child.delay;
      report.exited.push_back({i, *wait_status, child.delay});
    }
    if (absl::Now() < *child.restart_time) continue;
    const Status restarted = Restart(child);
    if (restarted.ok()) report.restarted.push_back({i, *wait_status, child.delay});
    report.failure.Update(restarted);
  }
  return report;
}

Status Supervisor::Restart(Child& child) {
  constexpr int kMaxTries = 5;
  StatusOr<Process> process = child.launch(/*is_retry=*/false);
  for (int tries = 1; !process.ok() && tries < kMaxTries; ++tries) {
    absl::SleepFor(absl::Milliseconds(200) * tries);
    process = child.launch(/*is_retry=*/true);
  }
  HS_RETURN_IF_ERROR(process.status());
  child.process = *std::move(process);
  child.started = absl::Now();
  child.restart_time.reset();
  return OkStatus();
}

bool Supervisor::AnyIsRunning() {
  return std::ranges::any_of(children_, [](Child& child) { return !child.process.Poll(); });
}

void Supervisor::SignalAll(int number) {
  for (Child& child : children_) child.process.Signal(number);
}

Status SuperviseCopies(const std::vector<std::vector<std::string>>& arguments) {
  HS_ASSIGN_OR_RETURN(const Path program, RealPath("/proc/self/exe"));
  Supervisor supervisor({.min = absl::Milliseconds(100), .max = absl::Seconds(30)});
  for (const std::vector<std::string>& words : arguments) {
    HS_RETURN_IF_ERROR(supervisor.Add(
        [&program, &words](bool /*is_retry*/) { return Process::Start(program, words, {}); }));
  }
  for (bool stopping = false; !stopping || supervisor.AnyIsRunning();) {
    const Supervisor::Report report = stopping ? Supervisor::Report() : supervisor.Poll();
    for (const Supervisor::Exit& exit : report.exited) {
      if (WIFEXITED(exit.wait_status) && WEXITSTATUS(exit.wait_status) == 2)
        return Invalid("process {} refused its flags", exit.child);
      Log(Severity::kWarning, "process {} {}; starting it again in {}", exit.child,
          EndingText(exit.wait_status), absl::FormatDuration(exit.restart_delay));
    }
    HS_RETURN_IF_ERROR(report.failure);
    if (const int number = AwaitStopSignal(absl::Milliseconds(50)); number != 0) {
      stopping = true;
      supervisor.SignalAll(number);
    }
  }
  return OkStatus();
}

}  // namespace halfstep
