// WordPiece: a word is the longest tokens that it starts with, or else unknown as a whole.

#include <nlohmann/json.hpp>

#include <algorithm>

#include "common/text.h"
#include "worker/tokenizer/stages.h"
#include "worker/tokenizer/unicode.h"

namespace halfstep::text {

StatusOr<WordModel> ReadWordPiece(const nlohmann::json& model,
                                  std::shared_ptr<const Vocabulary> vocabulary) {
  const int32_t* unknown = Find(*vocabulary, model.value("unk_token", "[UNK]"));
  if (unknown == nullptr) return Invalid("its unk_token is not in its vocabulary");
  return [vocabulary = std::move(vocabulary), unknown = *unknown,
          prefix = model.value("continuing_subword_prefix", "##"),
          longest = std::min<int64_t>(1000, model.value("max_input_chars_per_word", 100))](
             std::string_view word, std::vector<int32_t>& ids) {
    if (std::ranges::count_if(word, [](char byte) { return !IsContinuationByte(byte); }) > longest)
      return ids.push_back(unknown);
    const size_t first = ids.size();
    for (size_t lead = 0; !word.empty(); lead = prefix.size()) {
      std::string piece = prefix.substr(0, lead) + std::string(word);
      const int32_t* id = nullptr;
      while (piece.size() > lead && (id = Find(*vocabulary, piece)) == nullptr)
        piece.resize(piece.size() - LastCharacter(piece).size());
      if (id == nullptr) {
        ids.resize(first);
        return ids.push_back(unknown);
      }
      ids.push_back(*id);
      word.remove_prefix(piece.size() - lead);
    }
  };
}

}  // namespace halfstep::text
