#include "cli/local/log_relay.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <utility>

namespace halfstep::cli {
namespace {

constexpr int64_t kMaxBytesAtOnce = 1 << 20;

std::string LastDrawing(absl::string_view line) {
  line = absl::StripTrailingAsciiWhitespace(line);
  return std::string(line.substr(line.rfind('\r') + 1));
}

}  // namespace

LogRelay::LogRelay(Path log) : log_(std::move(log)) {
  if (const StatusOr<File> file = File::OpenToRead(log_); file.ok())
    offset_ = file->Size().value_or(0);
}

std::vector<std::string> LogRelay::TakeLines() {
  const StatusOr<File> file = File::OpenToRead(log_);
  if (!file.ok()) return {};
  std::string added(std::clamp<int64_t>(file->Size().value_or(0) - offset_, 0, kMaxBytesAtOnce),
                    ' ');
  if (!file->ReadAt(offset_, std::as_writable_bytes(std::span(added))).ok()) return {};
  offset_ += std::ssize(added);
  std::vector<std::string> lines = absl::StrSplit(unfinished_ + added, '\n');
  unfinished_ = std::move(lines.back());
  lines.pop_back();
  if (std::ssize(unfinished_) > kMaxBytesAtOnce) lines.push_back(std::exchange(unfinished_, {}));
  for (std::string& line : lines) line = LastDrawing(line);
  return lines;
}

}  // namespace halfstep::cli
