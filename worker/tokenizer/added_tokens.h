#pragma once

#include <bitset>
#include <optional>

#include "worker/tokenizer/stages.h"

namespace halfstep::text {

// Tokens that are found in the text as they stand, before it is cut into words.
class AddedTokens {
 public:
  // An added token's id, and tokenizer.json's single_word, lstrip and rstrip.
  struct Token {
    int32_t id = 0;
    bool whole_word = false;
    bool takes_space_before = false;
    bool takes_space_after = false;
  };
  // A token that was found, with the text on each side.
  struct Match {
    std::string_view before;
    int32_t id = 0;
    std::string_view after;
  };

  // Makes Find match `content` as `token`.
  void Add(std::string_view content, Token token);
  // Returns the first added token in `text`, and the longest of those that start there.
  std::optional<Match> Find(std::string_view text) const;

 private:
  std::bitset<256> first_bytes_;
  // A trie: a node and a byte lead to a node. The root is 0.
  absl::flat_hash_map<std::pair<int32_t, char>, int32_t> edges_;
  absl::flat_hash_map<int32_t, Token> ends_;
};

}  // namespace halfstep::text
