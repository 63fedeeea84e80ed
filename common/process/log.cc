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
  std::function<void(Severity, std::string_view)> tap;
};

// Never destroyed, so that any thread may log until the process is gone.
LogState& State() {
  static auto* const state = new LogState();
  return *state;
}

const char* LevelOf(Severity severity) {
  constexpr std::array kLevels = {"info", "warning", "error"};
  return kLevels[static_cast<size_t>(severity)];
}

std::string TimeNow() {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone());
}

Json FieldsOf(const LogSubject& subject) {
  Json fields = Json::object();
  if (!subject.worker.empty()) fields["worker"] = Printable(subject.worker);
  if (!subject.job.empty()) fields["job"] = Printable(subject.job);
  if (subject.rank) fields["rank"] = *subject.rank;
  if (subject.step) fields["step"] = *subject.step;
  return fields;
}

}  // namespace

void UseJsonLog() { State().json = true; }
bool LogsJson() { return State().json; }

void SetLogSubject(LogSubject subject) {
  const std::lock_guard lock(State().mutex);
  State().subject = std::move(subject);
}

void SetLogTap(std::function<void(Severity, std::string_view)> tap) {
  const std::lock_guard lock(State().mutex);
  State().tap = std::move(tap);
}

std::string LogText(Severity severity, std::string_view line, const LogSubject& subject) {
  std::string text = fmt::format("{} {} ", TimeNow(), LevelOf(severity));
  for (const Json fields = FieldsOf(subject); const auto& [key, value] : fields.items())
    text += fmt::format("{}={} ", key, value.is_string() ? value.get<std::string>() : Dump(value));
  return text + Printable(line);
}

void LogLine(Severity severity, std::string_view line) {
  const std::lock_guard lock(State().mutex);
  LogLine(severity, line, State().subject);
  if (State().tap && !State().subject.job.empty()) State().tap(severity, line);
}

void LogLine(Severity severity, std::string_view line, const LogSubject& subject) {
  std::string text;
  if (LogsJson()) {
    Json whole = {{"time", TimeNow()}, {"level", LevelOf(severity)}, {"message", Printable(line)}};
    whole.update(FieldsOf(subject));
    text = Dump(whole);
  } else {
    text = LogText(severity, line, subject);
  }
  // One call, so that the lines of different threads do not mix.
  std::fputs((text + "\n").c_str(), stderr);
}

}  // namespace halfstep
