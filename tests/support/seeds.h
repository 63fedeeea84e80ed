#pragma once

#include <absl/strings/numbers.h>

#include <cstdint>
#include <cstdlib>

#include "common/status.h"

namespace halfstep::testing {

// A number that the environment may set, to replay a seed or to run more of them.
inline int64_t Setting(const char* variable, int64_t otherwise) {
  const char* text = std::getenv(variable);
  if (text != nullptr) HS_CHECK(absl::SimpleAtoi(text, &otherwise));
  return otherwise;
}

}  // namespace halfstep::testing
