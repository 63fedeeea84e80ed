// What `AutoTokenizer` changes in a tokenizer.json, by the files that lie beside it.

#pragma once

#include <nlohmann/json.hpp>

#include <map>
#include <string>

#include "common/status.h"

namespace halfstep::text {

// Small files by name, as they lie in a Hugging Face folder.
using Companions = std::map<std::string, std::string>;

// An empty object if there is no such file.
StatusOr<nlohmann::json> ReadCompanion(const Companions& files, const std::string& name);

// tokenizer_config.json, with what special_tokens_map.json and added_tokens.json add to it.
StatusOr<nlohmann::json> ReadTokenizerSettings(const Companions& files);

// eos_token and its like, each with its text.
nlohmann::ordered_json NamedTokens(const nlohmann::json& settings);

// Adds the tokens that only `settings` have, and sets the stages that the tokenizer's class takes
// from them. Returns whether that may change any text's ids.
StatusOr<bool> ApplyTokenizerSettings(const nlohmann::json& settings, nlohmann::json& tokenizer);

}  // namespace halfstep::text
