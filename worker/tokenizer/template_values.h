// What a template can do with values, as Python would. These throw Failure, or the JSON library's
// errors.
#pragma once

#include <nlohmann/json.hpp>

#include <string>
#include <vector>

#include "worker/tokenizer/template_lexer.h"

namespace halfstep::text::jinja {

using Value = nlohmann::ordered_json;

inline constexpr size_t kMaxTextBytes = 64 << 20;

// The arguments of a call to a filter, a method or a function.
struct Arguments {
  std::vector<Value> positional;
  Value named = Value::object();
};

// Returns Jinja's undefined value.
inline Value Undefined() { return Value::value_t::discarded; }

// Returns Python's bool(`value`).
bool IsTrue(const Value& value);
// Returns `value` as {{ }} prints it.
std::string ToText(const Value& value);
// Returns the list that a loop over `value` goes through.
Value ItemsOf(const Value& value);

// Returns `value`[`key`].
Value Index(const Value& value, const Value& key);
// Returns `value`[`begin`:`end`:`step`]. Any of the three may be null.
Value Slice(const Value& value, const Value& begin, const Value& end, const Value& step);
// Applies the binary operator `sign` to `a` and `b`.
Value Operate(const std::string& sign, const Value& a, const Value& b);
// Applies the Jinja test `name` to `value`, as in `value is defined`.
bool Test(const std::string& name, const Value& value);
// Applies the filter or method `name` to `value`, with `arguments`.
Value Apply(const std::string& name, const Value& value, const Arguments& arguments);
// Calls the global function `name` with `arguments`.
Value CallFunction(const std::string& name, const Arguments& arguments);

}  // namespace halfstep::text::jinja
