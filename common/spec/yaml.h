// YAML, and so JSON, read into a plain tree of bounded size.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/status.h"

namespace halfstep {

inline constexpr size_t kMaxYamlDepth = 16;

// One value of a YAML document, with the values inside it.
struct YamlNode {
  enum class Kind : uint8_t { kNull, kScalar, kList, kMap };

  static constexpr int kUnnumbered = -1;

  Kind kind = Kind::kNull;
  std::string text;     // Of a scalar.
  bool quoted = false;  // So it is a string, whatever it looks like.
  int line = 0;         // From 1; 0 for an override; kUnnumbered in a text that a program wrote.
  std::string key;      // If its parent is a map.
  std::vector<YamlNode> children;
};

// Parses `text`, and expands aliases and `<<` merges. Refuses repeated keys, a second document,
// nesting deeper than kMaxYamlDepth, and aliases that expand to more than a few MiB. Empty text
// gives a null.
StatusOr<YamlNode> ParseYaml(std::string_view text);

}  // namespace halfstep
