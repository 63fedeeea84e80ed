// The stages of a tokenizer, as tokenizer.json describes them. Each takes valid UTF-8. The readers
// refuse what they do not support by its name, and throw the JSON library's errors.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/functional/function_ref.h>
#include <nlohmann/json_fwd.hpp>

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/status.h"

namespace halfstep::text {

// Where a piece of text starts, which decides whether a stage puts a space before it.
enum class Place : uint8_t {
  kFirst,      // At the start of the text.
  kLater,      // After an added token, or another piece.
  kContinued,  // Nowhere in particular: it is the rest of a text that was cut.
};

// One normalizer, which rewrites `text` in place.
using Normalizer = std::function<Status(std::string& text, Place place)>;
// Appends the stages of `json`, a tokenizer.json's "normalizer", to `normalizers`.
Status ReadNormalizers(const nlohmann::json& json, std::vector<Normalizer>& normalizers);

// Receives each `word` of a text in order.
using WordSink = absl::FunctionRef<Status(std::string_view word)>;
// One pre-tokenizer, which cuts `text` into words for `sink`.
using Splitter = std::function<Status(std::string_view text, Place place, WordSink sink)>;
// A tokenizer's pre-tokenizers, in order.
struct Splitters {
  std::vector<Splitter> stages;
  bool byte_level = false;  // The vocabulary spells each byte as a character.
};
// Adds the stages of `json`, a tokenizer.json's "pre_tokenizer", to `splitters`.
Status ReadSplitters(const nlohmann::json& json, Splitters& splitters);

// Ids by their text, which for a byte-level vocabulary is the bytes that it stands for.
using Vocabulary = absl::flat_hash_map<std::string, int32_t>;

// Returns the id of `text` in `vocabulary`, or null.
inline const int32_t* Find(const Vocabulary& vocabulary, std::string_view text) {
  const auto entry = vocabulary.find(absl::string_view(text.data(), text.size()));
  return entry == vocabulary.end() ? nullptr : &entry->second;
}

// Returns the bytes that `token`, of a byte-level vocabulary, stands for; or `token` itself if it
// spells none.
std::string BytesOfToken(std::string_view token);

// A tokenizer's model, which appends the ids of `word` to `ids`.
using WordModel = std::function<void(std::string_view word, std::vector<int32_t>& ids)>;
// Reads `model`, a tokenizer.json's "model" of type BPE.
StatusOr<WordModel> ReadBpe(const nlohmann::json& model,
                            std::shared_ptr<const Vocabulary> vocabulary, bool byte_level);
// Reads `model`, a tokenizer.json's "model" of type WordPiece.
StatusOr<WordModel> ReadWordPiece(const nlohmann::json& model,
                                  std::shared_ptr<const Vocabulary> vocabulary);

// Returns the error for a `stage` of a type, `name`, that is not implemented.
inline Status Unsupported(std::string_view stage, std::string_view name) {
  return Invalid("its {} {} is not supported", stage, name);
}

}  // namespace halfstep::text
