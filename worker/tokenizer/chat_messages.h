#pragma once

#include <nlohmann/json.hpp>

#include "common/status.h"

namespace halfstep::text {

// Its keys keep their order, which shows where a template writes an object out.
using ChatJson = nlohmann::ordered_json;

// Each of the assistant's turns takes a rendering of the whole chat to find.
inline constexpr size_t kMaxChatMessages = 1000;

// Checks the `messages` of a line of data, and gives them the form that templates expect: the usual
// roles in lower case. An error reads on from "line 3".
StatusOr<ChatJson> ReadMessages(const ChatJson& messages);

// Whether a message that ReadMessages gave is the assistant's, and is not marked as one to leave
// out.
bool IsLearnt(const ChatJson& message);
// Whether a message's key is one that says if the turn is learnt.
bool IsMark(std::string_view key);
bool HasToolCalls(const ChatJson& message);

// Replaces each tool call's arguments that are JSON in a string by that JSON. Returns whether there
// were any.
bool ParseToolArguments(ChatJson& messages);

}  // namespace halfstep::text
