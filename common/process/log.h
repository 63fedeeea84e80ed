// The daemons' log, on standard error. Control characters are escaped, so a job cannot forge a
// line.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace halfstep {

enum class Severity : uint8_t { kInfo, kWarning, kError };

// What a line is about.
struct LogSubject {
  std::string job;
  std::optional<int> rank;
  std::optional<int64_t> step;
  std::string worker;
};

// One object to a line, from here on.
void UseJsonLog();
bool LogsJson();
// For the lines that name none. It suits a worker, which has one job at a time.
void SetLogSubject(LogSubject subject);

void LogLine(Severity severity, std::string_view line);
void LogLine(Severity severity, std::string_view line, const LogSubject& subject);

template <typename... Args>
void Log(Severity severity, fmt::format_string<Args...> format, Args&&... args) {
  LogLine(severity, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace halfstep
