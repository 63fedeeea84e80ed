// What `AutoTokenizer` changes in a tokenizer.json, by the files that lie beside it.

#pragma once

#include <nlohmann/json.hpp>

#include <map>
#include <string>

#include "common/status.h"

namespace halfstep::text {

// Small files by name, as they lie in a Hugging Face folder.
using Companions = std::map<std::string, std::string>;

// Parses the JSON file `name` in `files`. Returns an empty object if there is no such file.
StatusOr<nlohmann::json> ReadCompanion(const Companions& files, const std::string& name);

// Returns the tokenizer_config.json in `files`, with what special_tokens_map.json and
// added_tokens.json add to it.
StatusOr<nlohmann::json> ReadTokenizerSettings(const Companions& files);

// Names the special tokens that `settings` leaves out, as its tokenizer_class does by default. One
// that is null stays so.
void NameDefaultTokens(nlohmann::json& settings);

// Returns the text of each named special token in `settings`, such as eos_token.
nlohmann::ordered_json NamedTokens(const nlohmann::json& settings);

// Adds to `tokenizer` the tokens that only `settings` has, and sets the stages that the tokenizer's
// class takes from `settings`. Returns whether that may change any text's ids.
StatusOr<bool> ApplyTokenizerSettings(const nlohmann::json& settings, nlohmann::json& tokenizer);

}  // namespace halfstep::text
