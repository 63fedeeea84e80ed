// JSON that comes from outside. Errors are kInvalidArgument.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <string_view>

#include "common/status.h"

namespace halfstep {

// The deepest nesting that is accepted, since copying or printing a value recurses.
inline constexpr int kMaxJsonDepth = 64;

// Parses `text`, which must be one JSON object. An error lacks its subject, as in "is not JSON:
// ...", so that the caller can put a file's name before it.
StatusOr<nlohmann::json> ParseJsonObject(std::string_view text);
// Parses `text` as ParseJsonObject does, and keeps the keys in their order.
StatusOr<nlohmann::ordered_json> ParseOrderedJsonObject(std::string_view text);

}  // namespace halfstep
