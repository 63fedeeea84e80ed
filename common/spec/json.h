// Messages as the JSON that people and scripts read. Unlike protobuf's own mapping it writes
// integers as numbers, enums as short lower-case words, times as Unix seconds, and what is not
// finite as null.
#pragma once

#include <nlohmann/json.hpp>

#include <string>

#include "halfstep/v1/history.pb.h"

namespace halfstep {

// A JSON value whose objects keep their keys in order.
using Json = nlohmann::ordered_json;

// Converts `message` to JSON, without the optional fields that are not set.
Json ToJson(const google::protobuf::Message& message);

// Serializes `json` on one line, without a newline. Broken UTF-8 is replaced.
std::string Dump(const Json& json);

// Returns the line of history.jsonl for `event`, without its newline.
std::string HistoryLine(const v1::Event& event);

}  // namespace halfstep
