#include "cli/render/follower.h"

#include <absl/time/clock.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "cli/render/display.h"
#include "common/spec/engines.h"
#include "common/spec/json.h"
#include "common/text.h"

namespace halfstep::cli {
namespace {

constexpr absl::Duration kLineInterval = absl::Seconds(5);

bool IsTerminal() {
  const char* type = std::getenv("TERM");
  return isatty(STDOUT_FILENO) != 0 && (type == nullptr || std::string_view(type) != "dumb");
}

// One column short of the terminal's width, since a line that wraps cannot be redrawn.
std::string Bar(const v1::Job& job) {
  winsize window{};
  const int64_t columns =
      (ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0 ? window.ws_col : 80) -
      1;
  const std::string text = ProgressText(job);
  constexpr int64_t kUsualText = 68;  // So that the bar keeps its width as the numbers change.
  const int64_t cells = std::min<int64_t>(30, columns - std::max(kUsualText, std::ssize(text)) - 3);
  if (cells < 5) return text.substr(0, columns);
  const int64_t done =
      std::min(cells, cells * job.progress().step() / std::max<int64_t>(1, TotalSteps(job)));
  return fmt::format("[{}{}] {}", std::string(done, '#'), std::string(cells - done, '-'), text);
}

// Applied steps show as progress, and the last state as the command's outcome.
bool IsOfNote(const v1::Event& event) {
  return !event.has_state() && !event.has_statistics() &&
         event.attempt().verdict() != v1::VERDICT_APPLY;
}

}  // namespace

Follower::Follower(bool json) : json_(json), terminal_(IsTerminal()) {}

void Follower::Show(const v1::WatchJobResponse& update) {
  std::string lines;
  for (const v1::Event& event : update.events()) {
    if (json_) lines += HistoryLine(event) + "\n";
    if (!json_ && IsOfNote(event)) lines += EventText(event) + "\n";
  }
  const v1::Job& job = update.job();
  std::string reason = job.state() == v1::JOB_STATE_QUEUED || job.state() == v1::JOB_STATE_STARTING
                           ? job.reason()
                           : "";
  if (job.state() == v1::JOB_STATE_QUEUED && !reason.empty() && job.engine() == kTransformersEngine)
    reason += "; it needs that engine because " + job.engine_reason();
  if (job.state() == v1::JOB_STATE_PAUSED)
    reason = fmt::format("paused; `halfstep resume {}` goes on", job.id());
  if (std::exchange(last_reason_, reason) != reason && !reason.empty() && !json_)
    lines += Printable(reason) + "\n";
  if (!lines.empty()) {
    ClearBar();
    Print(lines);
  }
  const bool caught_up =
      update.events().empty() || update.events().rbegin()->index() >= job.history_size();
  if (!json_ && caught_up && job.state() == v1::JOB_STATE_RUNNING) ShowProgress(job);
}

void Follower::ShowProgress(const v1::Job& job) {
  if (terminal_) {
    Print("\r" + Bar(job) + "\x1b[K");
    bar_visible_ = true;
  } else if (absl::Now() >= next_line_ && job.progress().attempt() != last_attempt_) {
    Print(ProgressText(job) + "\n");
    next_line_ = absl::Now() + kLineInterval;
    last_attempt_ = job.progress().attempt();
  }
}

void Follower::ClearBar() {
  if (std::exchange(bar_visible_, false)) Print("\r\x1b[K");
}

Status Outcome(const v1::Job& job) {
  if (job.state() == v1::JOB_STATE_SUCCEEDED) return OkStatus();
  if (job.invalid()) return Invalid("{}", job.reason());
  if (job.state() == v1::JOB_STATE_FAILED)
    return Error(StatusCode::kAborted, "{} failed: {}", job.id(), job.reason());
  return Error(StatusCode::kAborted, "{} was cancelled after step {}", job.id(),
               job.progress().step());
}

}  // namespace halfstep::cli
