// The daemons' log, on standard error. Control characters are escaped, so a job cannot forge a
// line.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace halfstep {

enum class Severity : uint8_t { kInfo, kWarning, kError };

// The job, rank, step and worker that a log line is about. Empty fields are left out.
struct LogSubject {
  std::string job;
  std::optional<int> rank;
  std::optional<int64_t> step;
  std::string worker;
};

// Makes every later log line a JSON object.
void UseJsonLog();
// Returns whether UseJsonLog has been called.
bool LogsJson();
// Sets `subject` for the lines that name none. This suits a worker, which has one job at a time.
void SetLogSubject(LogSubject subject);

// Also gives `tap` each later line that is logged under a job's subject from SetLogSubject. `tap`
// must not log.
void SetLogTap(std::function<void(Severity, std::string_view)> tap);

// Returns `line` as the text log has it, with the time and without a newline.
std::string LogText(Severity severity, std::string_view line, const LogSubject& subject);

// Logs `line` under the subject from SetLogSubject. Any thread may log.
void LogLine(Severity severity, std::string_view line);
// Logs `line` under `subject`.
void LogLine(Severity severity, std::string_view line, const LogSubject& subject);

// Logs `format` filled with `args`, under the subject from SetLogSubject.
template <typename... Args>
void Log(Severity severity, fmt::format_string<Args...> format, Args&&... args) {
  LogLine(severity, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace halfstep
