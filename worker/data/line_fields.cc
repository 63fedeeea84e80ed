#include "worker/data/line_fields.h"

#include <absl/strings/str_split.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "common/text.h"

namespace halfstep {
namespace {

using Json = nlohmann::ordered_json;

// What public data sets call the parts of a prompt, in the order in which they are read.
constexpr std::array kPromptNames = {"system",  "system_prompt", "instruction", "context",
                                     "article", "document",      "input",       "question",
                                     "query",   "problem",       "prompt"};
constexpr std::array kAnswerNames = {"completion", "output",   "response", "answer",
                                     "target",     "solution", "summary",  "chosen"};
constexpr std::array kOtherContentNames = {
    "text",     "text_pair", "title",    "body",          "content",
    "rejected", "answers",   "messages", "conversations", "tools",
    "labels",   "label",     "choices",  "reasoning",     "reasoning_content",
    "thinking", "history"};

// Null if it is missing or null.
const Json* FieldOf(const Json& object, const std::string& name) {
  if (!object.is_object()) return nullptr;
  if (const auto field = object.find(name); field != object.end())
    return field->is_null() ? nullptr : &*field;
  const size_t dot = name.find('.');
  const Json* inner = dot == std::string::npos ? nullptr : FieldOf(object, name.substr(0, dot));
  return inner == nullptr ? nullptr : FieldOf(*inner, name.substr(dot + 1));
}

}  // namespace

bool LooksLikeContent(const std::string& name, const Json& value) {
  if (value.is_null() || (value.is_structured() && value.empty())) return false;
  const std::string_view text =
      value.is_string() ? value.get_ref<const std::string&>() : std::string_view("?");
  const auto is_among = [lower = Lowercase(name)](const auto& names) {
    return std::ranges::count(names, lower) > 0;
  };
  // Dates, titles of sources and the like have fewer words.
  constexpr int64_t kProseSpaces = 8;
  return !text.empty() &&
         (is_among(kPromptNames) || is_among(kAnswerNames) || is_among(kOtherContentNames) ||
          std::ranges::count(text, ' ') >= kProseSpaces);
}

bool LineFields::Has(const std::string& name) const { return FieldOf(object_, name) != nullptr; }

StatusOr<std::string> LineFields::Text(const std::string& name, std::string_view setting) {
  const std::vector<std::string> parts =
      Has(name) ? std::vector{name} : std::vector<std::string>(absl::StrSplit(name, '+'));
  if (std::ranges::none_of(parts, [&](const std::string& part) { return Has(part); }))
    return AsUnsupported(Missing(name, setting));
  std::string text;
  for (const std::string& part : parts) {
    const Json* field = FieldOf(object_, part);
    if (field == nullptr) continue;
    if (!field->is_string()) {
      const Status refusal =
          Invalid("has a `{}` that is a JSON {}, but must be text", part, field->type_name());
      return field->is_array() ? AsUnsupported(refusal) : refusal;
    }
    used_.insert(part);
    MarkUsed(part);
    text += texts_.emplace_back(field->get_ref<const std::string&>());
    if (parts.size() > 1 && !texts_.back().empty()) text += '\n';
  }
  return text;
}

Status LineFields::Missing(const std::string& name, std::string_view setting) const {
  std::vector<std::string> names;
  for (const auto& [key, value] : object_.items()) {
    if (!value.is_null()) names.push_back(key);
  }
  return Invalid("has no `{}`, only {{{}}}; {}", name,
                 Abridge(fmt::format("{}", fmt::join(names, ", ")), 200), Advice(setting));
}

std::string LineFields::Advice(std::string_view setting) const {
  const auto texts_among = [&](const auto& names) {
    std::vector<std::string> found;
    for (const char* name : names) {
      for (const auto& [key, value] : object_.items()) {
        if (value.is_string() && Lowercase(key) == name) found.push_back(key);
      }
    }
    return found;
  };
  const std::vector<std::string> prompts = texts_among(kPromptNames);
  const std::vector<std::string> answers = texts_among(kAnswerNames);
  if (!prompts.empty() && !answers.empty()) {
    return has_targets_
               ? fmt::format("set data.text_field={} and data.target_field={}",
                             fmt::join(prompts, "+"), answers.front())
               : fmt::format("set data.text_field={}+{}", fmt::join(prompts, "+"), answers.front());
  }
  for (const auto& [key, value] : object_.items()) {
    if (value.is_array() && !value.empty() && value[0].is_object())
      return fmt::format(
          "if `{}` is a chat, call it `messages`, and give each turn a `content` and a `role`: "
          "system, user or assistant",
          Abridge(key, 60));
  }
  const bool has_two = std::ranges::count_if(object_, &Json::is_string) > 1;
  return fmt::format(
      "set {}{}", setting,
      has_two && has_targets_ && setting == "data.text_field"
          ? ", in which a plus joins fields, and data.target_field if only one field "
            "is to be learnt"
          : "");
}

std::vector<std::string> LineFields::Unused() const {
  std::vector<std::string> unused;
  const auto check = [&](const std::string& path, const std::string& key, const Json& value) {
    if (used_.contains(path) || !LooksLikeContent(key, value)) return;
    // Some data sets have the parts of their `text` beside it.
    const auto holds = [&](std::string_view text) {
      return text.find(value.get_ref<const std::string&>()) != std::string_view::npos;
    };
    if (!value.is_string() || Lowercase(key).starts_with("label") ||
        std::ranges::none_of(texts_, holds))
      unused.push_back(Abridge(path, 40));
  };
  for (const auto& [key, value] : object_.items()) {
    check(key, key, value);
    // An object that gave one text may hold others.
    const auto inner = used_.lower_bound(key + ".");
    if (!value.is_object() || inner == used_.end() || !inner->starts_with(key + ".")) continue;
    for (const auto& [name, field] : value.items())
      check(fmt::format("{}.{}", key, name), name, field);
  }
  return unused;
}

}  // namespace halfstep
