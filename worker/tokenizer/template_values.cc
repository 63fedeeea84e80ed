#include "worker/tokenizer/template_values.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "worker/tokenizer/unicode.h"

namespace halfstep::text::jinja {
namespace {

constexpr int64_t kMaxItems = 1 << 20;

// Small enough that no sum or product of two overflows.
int64_t Whole(const Value& value) {
  if (!value.is_number_integer() || value > INT32_MAX || value < INT32_MIN)
    throw Failure("it does sums on " + ToText(value));
  return value;
}

// As json.dumps, with its spaces.
std::string ToJsonText(const Value& value) {
  if (!value.is_structured()) return value.dump();
  std::string text;
  for (const auto& [key, item] : value.items())
    text += (text.empty() ? "" : ", ") + (value.is_object() ? Value(key).dump() + ": " : "") +
            ToJsonText(item);
  return value.is_object() ? "{" + text + "}" : "[" + text + "]";
}

std::string Strip(std::string_view text, bool start, bool end, const Arguments& arguments) {
  if (arguments.positional.empty()) {
    if (start) text = TrimStart(text);
    return std::string(end ? TrimEnd(text) : text);
  }
  const std::string letters = arguments.positional[0];
  if (start) text.remove_prefix(std::min(text.size(), text.find_first_not_of(letters)));
  return std::string(end ? text.substr(0, text.find_last_not_of(letters) + 1) : text);
}

std::optional<Value> ApplyToText(const std::string& name, const std::string& text,
                                 const Arguments& arguments) {
  const auto argument = [&](size_t i) { return arguments.positional.at(i).get<std::string>(); };
  if (name == "trim" || name == "strip" || name == "lstrip" || name == "rstrip")
    return Strip(text, name != "rstrip", name != "lstrip", arguments);
  if (name == "string" || name == "safe") return text;
  if (name == "lower") return absl::AsciiStrToLower(text);
  if (name == "upper") return absl::AsciiStrToUpper(text);
  if (name == "startswith") return text.starts_with(argument(0));
  if (name == "endswith") return text.ends_with(argument(0));
  if (name == "split" && arguments.positional.size() == 1)
    return std::vector<std::string>(absl::StrSplit(text, argument(0)));
  if (name != "replace" || arguments.positional.size() != 2) return std::nullopt;
  if (text.size() * (1 + argument(1).size()) > 16 * kMaxTextBytes)
    throw Failure("it makes too long a text");
  return absl::StrReplaceAll(text, {{argument(0), argument(1)}});
}

bool Contains(const Value& whole, const Value& part) {
  if (whole.is_string())
    return whole.get_ref<const std::string&>().find(part.get<std::string>()) != std::string::npos;
  const Value items = ItemsOf(whole);
  return std::find(items.begin(), items.end(), part) != items.end();
}

Value Join(const std::string& sign, const Value& a, const Value& b) {
  if (sign == "+" && a.is_array() && b.is_array()) {
    if (a.size() + b.size() > kMaxItems) throw Failure("it makes too long a list");
    Value both = a;
    both.insert(both.end(), b.begin(), b.end());
    return both;
  }
  if (sign == "+" && !(a.is_string() && b.is_string()))
    throw Failure("it adds text to something that is missing or is not text");
  std::string text = ToText(a) + ToText(b);
  if (text.size() > kMaxTextBytes) throw Failure("it makes too long a text");
  return text;
}

}  // namespace

bool IsTrue(const Value& value) {
  if (value.is_string()) return !value.get_ref<const std::string&>().empty();
  return !value.is_discarded() && !value.empty() && value != false && value != 0;
}

std::string ToText(const Value& value) {
  if (value.is_string()) return value;
  if (value.is_discarded()) return "";
  if (value.is_structured()) throw Failure("it prints a list or a mapping as it is");
  if (value.is_boolean()) return value.get<bool>() ? "True" : "False";
  return value.is_null() ? "None" : value.dump();
}

Value ItemsOf(const Value& value) {
  if (value.is_array()) return value;
  Value items = Value::array();
  if (value.is_object()) {
    for (const auto& [key, item] : value.items()) items.push_back(key);
  } else if (!value.is_discarded()) {
    const std::string text = value;
    for (size_t at = 0; at < text.size(); at += LengthOfCharacter(text[at]))
      items.push_back(text.substr(at, LengthOfCharacter(text[at])));
  }
  return items;
}

Value Index(const Value& value, const Value& key) {
  if (value.is_discarded())
    throw Failure("it looks for " + ToText(key) + " in something that is missing");
  if (value.is_object() && key.is_string()) return value.value(key.get<std::string>(), Undefined());
  if (!key.is_number_integer() || !(value.is_array() || value.is_string())) return Undefined();
  if (value.is_string()) return Index(ItemsOf(value), key);
  const int64_t place = Whole(key) + (key < 0 ? std::ssize(value) : 0);
  return place >= 0 && place < std::ssize(value) ? value[place] : Undefined();
}

Value Slice(const Value& value, const Value& begin, const Value& end, const Value& step) {
  const Value items = ItemsOf(value);
  const int64_t size = std::ssize(items);
  const int64_t stride = step.is_null() ? 1 : Whole(step);
  if (stride == 0) throw Failure("a slice has a step of 0");
  const int64_t shift = stride > 0 ? 0 : -1;
  const auto place = [&](const Value& bound, bool is_low) {
    if (bound.is_null()) return (is_low ? 0 : size) + shift;
    return std::clamp(Whole(bound) + (bound < 0 ? size : 0), shift, size + shift);
  };
  Value part = Value::array();
  for (int64_t at = place(begin, stride > 0), stop = place(end, stride < 0);
       stride > 0 ? at < stop : at > stop; at += stride)
    part.push_back(items[at]);
  return value.is_string() ? Apply("join", part, {}) : part;
}

Value Operate(const std::string& sign, const Value& a, const Value& b) {
  const bool equal = a.is_discarded() || b.is_discarded() ? a.type() == b.type() : a == b;
  if (sign == "==" || sign == "!=") return equal == (sign == "==");
  if (sign == "in") return Contains(b, a);
  if (sign == "~" || (sign == "+" && !a.is_number())) return Join(sign, a, b);
  const int64_t x = Whole(a);
  const int64_t y = Whole(b);
  if (sign[0] == '<' || sign[0] == '>')
    return equal ? sign.size() == 2 : (x < y) == (sign[0] == '<');
  if (sign == "+" || sign == "-") return sign == "+" ? x + y : x - y;
  if (sign == "*") return x * y;
  if (y == 0) throw Failure("it divides by 0");
  const int64_t remainder = (x % y + y) % y;
  return sign == "%" ? remainder : (x - remainder) / y;
}

bool Test(const std::string& name, const Value& value) {
  if (name == "defined" || name == "undefined")
    return value.is_discarded() == (name == "undefined");
  if (name == "none") return value.is_null();
  if (name == "string") return value.is_string();
  if (name == "mapping") return value.is_object();
  if (name == "number" || name == "integer") return value.is_number();
  if (name == "boolean") return value.is_boolean();
  if (name == "true" || name == "false") return value.is_boolean() && value == (name == "true");
  if (name == "iterable" || name == "sequence") return value.is_structured() || value.is_string();
  throw Failure("the test " + name + " is not supported");
}

Value Apply(const std::string& name, const Value& value, const Arguments& arguments) {
  const auto argument = [&](size_t i, const Value& fallback) {
    return i < arguments.positional.size() ? arguments.positional[i] : fallback;
  };
  if (!arguments.named.empty()) throw Failure(name + " is not supported with named arguments");
  if (name == "default")
    return value.is_discarded() || (IsTrue(argument(1, false)) && !IsTrue(value)) ? argument(0, "")
                                                                                  : value;
  if (name == "length" || name == "count") return ItemsOf(value).size();
  if (name == "list" || name == "keys") return ItemsOf(value);
  if (name == "first" || name == "last") return Index(ItemsOf(value), name == "first" ? 0 : -1);
  if (name == "get") return value.value(argument(0, "").get<std::string>(), argument(1, nullptr));
  if (name == "tojson" && arguments.positional.empty()) return ToJsonText(value);
  if (name == "items") {
    Value pairs = Value::array();
    for (const auto& [key, item] : value.items()) pairs.push_back(Value::array({key, item}));
    return pairs;
  }
  if (name == "join") {
    std::vector<std::string> parts;
    for (const Value& item : ItemsOf(value)) parts.push_back(ToText(item));
    if (parts.size() * ToText(argument(0, "")).size() > kMaxTextBytes)
      throw Failure("it makes too long a text");
    return fmt::format("{}", fmt::join(parts, ToText(argument(0, ""))));
  }
  if (!value.is_structured()) {
    if (std::optional<Value> result = ApplyToText(name, ToText(value), arguments))
      return *std::move(result);
  }
  throw Failure(fmt::format("{} is not supported for a {}", name, value.type_name()));
}

Value CallFunction(const std::string& name, const Arguments& arguments) {
  const std::vector<Value>& given = arguments.positional;
  if (name == "raise_exception") throw Failure(ToText(given.at(0)));
  if (name == "namespace") return arguments.named;
  if (name != "range") throw Failure("the function " + name + " is not supported");
  const int64_t end = Whole(given.at(given.size() > 1 ? 1 : 0));
  const int64_t step = given.size() > 2 ? Whole(given[2]) : 1;
  Value numbers = Value::array();
  for (int64_t at = given.size() > 1 ? Whole(given[0]) : 0; step > 0 ? at < end : at > end;
       at += step) {
    if (numbers.size() == kMaxItems) throw Failure("it makes too long a list");
    numbers.push_back(at);
  }
  return numbers;
}

}  // namespace halfstep::text::jinja
