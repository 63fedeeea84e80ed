#include "common/json_text.h"

#include <nlohmann/json.hpp>

#include "common/text.h"

namespace halfstep {
namespace {

bool IsTooDeep(std::string_view text) {
  int64_t depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size() && depth <= kMaxJsonDepth; ++i) {
    if (text[i] == '"') in_string = !in_string;
    if (text[i] == '\\') ++i;
    if (in_string || i >= text.size()) continue;
    if (text[i] == '{' || text[i] == '[') ++depth;
    if (text[i] == '}' || text[i] == ']') --depth;
  }
  return depth > kMaxJsonDepth;
}

template <typename Value>
StatusOr<Value> ParseObject(std::string_view text) {
  if (IsTooDeep(text)) return Invalid("is nested over {} deep, which is the limit", kMaxJsonDepth);
  try {
    Value value = Value::parse(text);
    if (value.is_object()) return StatusOr<Value>(absl::in_place, std::move(value));
    return Invalid("is a JSON {}, but must be an object", value.type_name());
  } catch (const nlohmann::json::exception& error) {
    std::string_view why = error.what();
    why.remove_prefix(why.find("] ") + 2);
    // A line of a file has a number of its own.
    if (const size_t column = why.find("column ");
        column != std::string_view::npos && text.find('\n') == std::string_view::npos)
      why.remove_prefix(column);
    return Invalid("is not JSON: {}", Abridge(Printable(why), 200));
  }
}

}  // namespace

StatusOr<nlohmann::json> ParseJsonObject(std::string_view text) {
  return ParseObject<nlohmann::json>(text);
}

StatusOr<nlohmann::ordered_json> ParseOrderedJsonObject(std::string_view text) {
  return ParseObject<nlohmann::ordered_json>(text);
}

}  // namespace halfstep
