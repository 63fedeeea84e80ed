// JSON that comes from outside. Errors are kInvalidArgument.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <string_view>

#include "common/status.h"

namespace halfstep {

// To copy or to print a value recurses.
inline constexpr int kMaxJsonDepth = 64;

// The errors read on from "it", as in "is not JSON: ...".
StatusOr<nlohmann::json> ParseJsonObject(std::string_view text);
// Likewise, with the keys left in their order.
StatusOr<nlohmann::ordered_json> ParseOrderedJsonObject(std::string_view text);

}  // namespace halfstep
