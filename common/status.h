// Errors. A Status reports what came from outside; HS_CHECK is for our own bugs.
#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <fmt/core.h>

#include <string>
#include <string_view>
#include <utility>

namespace halfstep {

using absl::OkStatus;
using absl::Status;
using absl::StatusCode;
using absl::StatusOr;

// Returns a status with `code`, whose message is `format` filled with `args`.
template <typename... Args>
Status Error(StatusCode code, fmt::format_string<Args...> format, Args&&... args) {
  return {code, fmt::format(format, std::forward<Args>(args)...)};
}

// Returns kInvalidArgument, which says that the user's job or command is wrong. The programs exit
// with status 2 on this code.
template <typename... Args>
Status Invalid(fmt::format_string<Args...> format, Args&&... args) {
  return Error(StatusCode::kInvalidArgument, format, std::forward<Args>(args)...);
}

// Returns `status` with the mark that the user's job may be right, and only beyond the native
// engine. Under `engine: auto` such a job goes to the transformers engine. An OK status stays OK.
Status AsUnsupported(Status status);
// Returns whether `status` has that mark.
bool IsUnsupported(const Status& status);

// Returns kInvalidArgument with a message of its own, for an error that `cause` led to. The result
// is unsupported if `cause` is.
template <typename... Args>
Status InvalidFor(const Status& cause, fmt::format_string<Args...> format, Args&&... args) {
  const Status status = Invalid(format, std::forward<Args>(args)...);
  return IsUnsupported(cause) ? AsUnsupported(status) : status;
}

// Returns the message of `status`, without its code.
std::string Message(const Status& status);

// Returns `status` with "`context`: " in front of its message. An OK status stays OK.
Status Annotate(const Status& status, std::string_view context);

// Returns "`what`: " and the text of errno, under the status code that errno maps to.
Status ErrnoError(std::string_view what);

// Reports that `condition` was false at `file` and `line`, and aborts. Use HS_CHECK instead.
[[noreturn]] void FailCheck(const char* file, int line, const char* condition);

}  // namespace halfstep

#define HS_CHECK(condition) \
  ((condition) ? void(0) : ::halfstep::FailCheck(__FILE__, __LINE__, #condition))

#define HS_RETURN_IF_ERROR(...)                                                      \
  do {                                                                               \
    if (::absl::Status hs_status = (__VA_ARGS__); !hs_status.ok()) return hs_status; \
  } while (false)

#define HS_JOIN_TOKENS(a, b) a##b
#define HS_JOIN(a, b) HS_JOIN_TOKENS(a, b)

#define HS_ASSIGN_OR_RETURN(target, ...)                                                  \
  auto HS_JOIN(hs_result_, __LINE__) = (__VA_ARGS__);                                     \
  if (!HS_JOIN(hs_result_, __LINE__).ok()) return HS_JOIN(hs_result_, __LINE__).status(); \
  target = *std::move(HS_JOIN(hs_result_, __LINE__))
