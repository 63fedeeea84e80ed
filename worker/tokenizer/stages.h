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

using Normalizer = std::function<Status(std::string& text, Place place)>;
Status ReadNormalizers(const nlohmann::json& json, std::vector<Normalizer>& normalizers);

using WordSink = absl::FunctionRef<Status(std::string_view word)>;
using Splitter = std::function<Status(std::string_view text, Place place, WordSink sink)>;
struct Splitters {
  std::vector<Splitter> stages;
  bool byte_level = false;  // The vocabulary spells each byte as a character.
};
Status ReadSplitters(const nlohmann::json& json, Splitters& splitters);

// Ids by their text, which for a byte-level vocabulary is the bytes that it stands for.
using Vocabulary = absl::flat_hash_map<std::string, int32_t>;

inline const int32_t* Find(const Vocabulary& vocabulary, std::string_view text) {
  const auto entry = vocabulary.find(absl::string_view(text.data(), text.size()));
  return entry == vocabulary.end() ? nullptr : &entry->second;
}

// The bytes that a token of a byte-level vocabulary stands for; itself if it spells none.
std::string BytesOfToken(std::string_view token);

// Appends the ids of one word.
using WordModel = std::function<void(std::string_view word, std::vector<int32_t>& ids)>;
StatusOr<WordModel> ReadBpe(const nlohmann::json& model,
                            std::shared_ptr<const Vocabulary> vocabulary, bool byte_level);
StatusOr<WordModel> ReadWordPiece(const nlohmann::json& model,
                                  std::shared_ptr<const Vocabulary> vocabulary);

inline Status Unsupported(std::string_view stage, std::string_view name) {
  return Invalid("its {} {} is not supported", stage, name);
}

}  // namespace halfstep::text
