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

struct Arguments {
  std::vector<Value> positional;
  Value named = Value::object();
};

inline Value Undefined() { return Value::value_t::discarded; }

bool IsTrue(const Value& value);
std::string ToText(const Value& value);
// What a loop goes over.
Value ItemsOf(const Value& value);

Value Index(const Value& value, const Value& key);
// The bounds may be null.
Value Slice(const Value& value, const Value& begin, const Value& end, const Value& step);
Value Operate(const std::string& sign, const Value& a, const Value& b);
bool Test(const std::string& name, const Value& value);
// A filter or a method.
Value Apply(const std::string& name, const Value& value, const Arguments& arguments);
Value CallFunction(const std::string& name, const Arguments& arguments);

}  // namespace halfstep::text::jinja
