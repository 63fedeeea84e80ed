#include "common/status.h"

#include <absl/strings/cord.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <system_error>

namespace halfstep {
namespace {

constexpr const char* kUnsupportedMark = "halfstep/unsupported";

}  // namespace

Status AsUnsupported(Status status) {
  status.SetPayload(kUnsupportedMark, absl::Cord());
  return status;
}

bool IsUnsupported(const Status& status) { return status.GetPayload(kUnsupportedMark).has_value(); }

std::string Message(const Status& status) { return std::string(status.message()); }

Status Annotate(const Status& status, std::string_view context) {
  if (status.ok()) return status;
  const Status annotated = Error(status.code(), "{}: {}", context, Message(status));
  return IsUnsupported(status) ? AsUnsupported(annotated) : annotated;
}

Status ErrnoError(std::string_view what) {
  const int number = errno;
  return Error(absl::ErrnoToStatusCode(number), "{}: {}", what,
               std::generic_category().message(number));
}

void FailCheck(const char* file, int line, const char* condition) {
  fmt::print(stderr, "{}:{}: internal error, please report it: {}\n", file, line, condition);
  std::abort();
}

}  // namespace halfstep
