#pragma once

#include <cstdint>

namespace halfstep {

// Divides `value`, which is not negative, by `divisor` and rounds up.
constexpr int64_t CeilDiv(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

// Rounds `value`, which is not negative, up to a multiple of `multiple`.
constexpr int64_t RoundUp(int64_t value, int64_t multiple) {
  return CeilDiv(value, multiple) * multiple;
}

// The integers from `begin` up to, but not including, `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  constexpr int64_t size() const { return end - begin; }
  constexpr bool operator==(const Range&) const = default;
};

// Splits [0, `total`) into `parts` ranges whose sizes differ by at most one, and returns range
// number `part`.
constexpr Range Share(int64_t total, int64_t parts, int64_t part) {
  return {total * part / parts, total * (part + 1) / parts};
}

}  // namespace halfstep
