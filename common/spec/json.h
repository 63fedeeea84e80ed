// Messages as the JSON that people and scripts read. Unlike protobuf's own mapping it writes
// integers as numbers, enums as short lower-case words, times as Unix seconds, and what is not
// finite as null.
#pragma once

#include <nlohmann/json.hpp>

#include <string>

#include "halfstep/v1/history.pb.h"

namespace halfstep {

using Json = nlohmann::ordered_json;

// Leaves out the optional fields that are not set.
Json ToJson(const google::protobuf::Message& message);

// One line, without its newline. Broken UTF-8 is replaced.
std::string Dump(const Json& json);

// A line of history.jsonl, without its newline.
std::string HistoryLine(const v1::Event& event);

}  // namespace halfstep
