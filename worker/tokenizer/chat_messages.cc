#include "worker/tokenizer/chat_messages.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "common/json_text.h"
#include "common/text.h"

namespace halfstep::text {
namespace {

// The keys with which fine-tuning tools mark a turn, each with the value that leaves it out.
constexpr std::array kMarks = {std::pair("weight", false),      std::pair("train", false),
                               std::pair("training", false),    std::pair("trainable", false),
                               std::pair("learn", false),       std::pair("loss", false),
                               std::pair("loss_mask", false),   std::pair("step_loss_mask", false),
                               std::pair("loss_weight", false), std::pair("loss_scale", false),
                               std::pair("masked", true)};

// None if the message lacks the mark, or gives it a value other than true, false, 1 and 0.
std::optional<bool> MarkOf(const ChatJson& message, const char* key) {
  const ChatJson value = message.value(key, ChatJson());
  if (value.is_boolean()) return value.get<bool>();
  return value == 0 || value == 1 ? std::optional(value == 1) : std::nullopt;
}

StatusOr<std::string> ReadRole(const std::string& given) {
  std::string role = Lowercase(std::string(absl::StripAsciiWhitespace(given)));
  for (const char* usual : {"system", "user", "assistant", "tool"}) {
    if (role == usual) return role;
  }
  const std::vector<std::string> assistant = {"assistant"};
  const std::array synonyms = {"gpt", "chatgpt", "bot", "chatbot", "model", "ai"};
  if (std::ranges::count(synonyms, role) > 0 || Suggest(role, assistant).starts_with("did you"))
    return AsUnsupported(
        Invalid("has the role \"{}\", but only \"assistant\" is learnt; rename it", given));
  return given;
}

Status CheckMessage(const ChatJson& message) {
  const auto has_text = [&](const char* key) {
    return message.contains(key) && message[key].is_string();
  };
  if (!has_text("role") ||
      !(has_text("content") ||
        (HasToolCalls(message) && message.value("content", ChatJson()).is_null())))
    return AsUnsupported(Invalid("without a `role` and a `content` that are text"));
  for (const auto& [key, leaves_out] : kMarks) {
    if (!message.value(key, ChatJson()).is_null() && !MarkOf(message, key))
      return Invalid("whose `{}` is {}, but a turn is either learnt or not; use 1 or 0", key,
                     Abridge(message[key].dump(), 40));
  }
  if (!message.value("mask", ChatJson()).is_null())
    return Invalid(
        "with a `mask`, which some tools set to learn a turn and others to leave it out; rename "
        "it to `train` or to `masked`");
  if (!message.value("function_call", ChatJson()).is_null())
    return AsUnsupported(
        Invalid("with a `function_call`, which templates leave out; put it in `tool_calls`"));
  return OkStatus();
}

}  // namespace

StatusOr<ChatJson> ReadMessages(const ChatJson& messages) {
  if (!messages.is_array() || messages.empty())
    return AsUnsupported(Invalid("has `messages` that is not a list of turns"));
  if (messages.size() > kMaxChatMessages)
    return Invalid("has {} messages, but the limit is {}; split the chat", messages.size(),
                   kMaxChatMessages);
  ChatJson read = messages;
  for (size_t i = 0; i < read.size(); ++i) {
    if (const Status status = CheckMessage(read[i]); !status.ok())
      return InvalidFor(status, "has a message, number {}, {}", i + 1, Message(status));
    HS_ASSIGN_OR_RETURN(read[i]["role"], ReadRole(read[i]["role"]));
  }
  return StatusOr<ChatJson>(absl::in_place, std::move(read));
}

bool IsLearnt(const ChatJson& message) {
  return message["role"] == "assistant" && std::ranges::none_of(kMarks, [&](const auto& mark) {
           return MarkOf(message, mark.first) == mark.second;
         });
}

bool IsMark(std::string_view key) {
  return std::ranges::any_of(kMarks, [&](const auto& mark) { return key == mark.first; });
}

bool HasToolCalls(const ChatJson& message) {
  return message.contains("tool_calls") && message["tool_calls"].is_array() &&
         !message["tool_calls"].empty();
}

bool ParseToolArguments(ChatJson& messages) {
  bool any = false;
  for (ChatJson& message : messages) {
    if (!HasToolCalls(message)) continue;
    for (ChatJson& call : message["tool_calls"]) {
      ChatJson& function = call.contains("function") ? call["function"] : call;
      if (!function.contains("arguments") || !function["arguments"].is_string()) continue;
      StatusOr<ChatJson> parsed = ParseOrderedJsonObject(function["arguments"].get<std::string>());
      any |= parsed.ok();
      if (parsed.ok()) function["arguments"] = *std::move(parsed);
    }
  }
  return any;
}

}  // namespace halfstep::text
