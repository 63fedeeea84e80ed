#pragma once

#include <nlohmann/json.hpp>

#include "common/status.h"

namespace halfstep::text {

// JSON whose keys keep their order, which shows where a template writes an object out.
using ChatJson = nlohmann::ordered_json;

// The most messages in a chat. Finding each of the assistant's turns takes a rendering of the whole
// chat.
inline constexpr size_t kMaxChatMessages = 1000;

// Checks the `messages` of a line of data, and returns them in the form that templates expect: the
// usual roles in lower case. An error is worded to follow a subject such as "line 3".
StatusOr<ChatJson> ReadMessages(const ChatJson& messages);

// Returns whether `message`, from ReadMessages, is the assistant's and is not masked out of the
// loss.
bool IsLearnt(const ChatJson& message);
// Returns whether `key` is one of a message's keys that say if the turn counts towards the loss.
bool IsMark(std::string_view key);
// Returns whether `message` has any tool calls.
bool HasToolCalls(const ChatJson& message);

// Parses, in place, the tool calls' arguments in `messages` that are JSON in a string. Returns
// whether there were any.
bool ParseToolArguments(ChatJson& messages);

}  // namespace halfstep::text
