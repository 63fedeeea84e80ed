#include "common/process/log.h"

#include <absl/time/clock.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <mutex>

#include "common/spec/json.h"
#include "common/text.h"

namespace halfstep {
namespace {

struct LogState {
  std::atomic<bool> json = false;
  std::mutex mutex;
  LogSubject subject;
};

// Never destroyed, so that any thread may log until the process is gone.
LogState& State() {
  static auto* const state = new LogState();
  return *state;
}

}  // namespace

void UseJsonLog() { State().json = true; }
bool LogsJson() { return State().json; }

void SetLogSubject(LogSubject subject) {
  const std::lock_guard lock(State().mutex);
  State().subject = std::move(subject);
}

void LogLine(Severity severity, std::string_view line) {
  const std::lock_guard lock(State().mutex);
  LogLine(severity, line, State().subject);
}

void LogLine(Severity severity, std::string_view line, const LogSubject& subject) {
  constexpr std::array kLevels = {"info", "warning", "error"};
  const char* level = kLevels[static_cast<size_t>(severity)];
  const std::string time =
      absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone());
  Json fields = Json::object();
  if (!subject.worker.empty()) fields["worker"] = Printable(subject.worker);
  if (!subject.job.empty()) fields["job"] = Printable(subject.job);
  if (subject.rank) fields["rank"] = *subject.rank;
  if (subject.step) fields["step"] = *subject.step;
  std::string text = fmt::format("{} {} ", time, level);
  if (LogsJson()) {
    Json whole = {{"time", time}, {"level", level}, {"message", Printable(line)}};
    whole.update(fields);
    text = Dump(whole);
  } else {
    for (const auto& [key, value] : fields.items())
      text +=
          fmt::format("{}={} ", key, value.is_string() ? value.get<std::string>() : Dump(value));
    text += Printable(line);
  }
  // One call, so that the lines of different threads do not mix.
  std::fputs((text + "\n").c_str(), stderr);
}

}  // namespace halfstep
