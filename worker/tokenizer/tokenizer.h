#pragma once

#include <optional>
#include <set>
#include <span>

#include "common/arithmetic.h"
#include "worker/tokenizer/added_tokens.h"

namespace halfstep::text {

// Turns text into the ids that Hugging Face's `tokenizers` gives, and back. Any thread may use it.
class Tokenizer {
 public:
  // One item of the post-processor's template: a special token, or the place of a text.
  struct Slot {
    static constexpr int32_t kFirstText = -1;
    static constexpr int32_t kSecondText = -2;
    int32_t id = kFirstText;
    int32_t type = 0;
  };
  // The post-processor's template for one text or for a pair.
  using Frame = std::vector<Slot>;

  // Returns the tokenizer under which each byte is its own token, and which takes any bytes.
  static Tokenizer Bytes();
  // Parses `json`, the text of a tokenizer.json.
  static StatusOr<Tokenizer> Parse(std::string_view json);
  // Reads `json`, a parsed tokenizer.json.
  static StatusOr<Tokenizer> FromJson(const nlohmann::json& json);

  // Returns whether this tokenizer came from Bytes().
  bool is_bytes() const { return is_bytes_; }
  // Returns a number that is above every id.
  int32_t size() const { return static_cast<int32_t>(pieces_.size()); }
  // Returns the id of `token`, if the tokenizer has that token.
  std::optional<int32_t> IdOf(std::string_view token) const;
  // Returns whether `id` is a special token, which Decode leaves out.
  bool IsSpecial(int32_t id) const { return id < size() && special_[id]; }
  // Returns whether `id` is an added token, which is matched in a text before the text is split.
  bool IsAdded(int32_t id) const { return added_ids_.contains(id); }
  const std::set<int32_t>& added_ids() const { return added_ids_; }
  // Returns whether `id` stands for white space alone.
  bool IsBlank(int32_t id) const {
    return PieceOf(id).find_first_not_of(" \t\r\n") == std::string_view::npos;
  }
  const Frame& single_frame() const { return single_frame_; }
  const Frame& pair_frame() const { return pair_frame_; }

  // Returns the bytes that `id` stands for within a text.
  std::string_view PieceOf(int32_t id) const {
    return id < size() ? std::string_view(pieces_[id]) : "\ufffd";
  }
  // Returns the UTF-8 text of `ids`, without the special tokens. Unless the text `continues`
  // another, a space that encoding put first is taken off.
  std::string Decode(std::span<const int32_t> ids, bool continues = false) const;

 private:
  // Encodes text with a Tokenizer, which must outlive it, and caches the ids of words. Each thread
  // needs its own Encoder.
  friend class Encoder;
  friend class TokenizerFile;

  bool is_bytes_ = false;
  AddedTokens raw_tokens_;
  std::vector<Normalizer> normalizers_;
  AddedTokens normalized_tokens_;
  Splitters splitters_;
  WordModel model_;
  std::shared_ptr<Vocabulary> vocabulary_ = std::make_shared<Vocabulary>();
  Vocabulary added_;
  std::set<int32_t> added_ids_;
  Frame single_frame_ = {{Slot::kFirstText}};
  Frame pair_frame_ = {{Slot::kFirstText}, {Slot::kSecondText, 1}};
  std::vector<std::string> pieces_;
  std::vector<bool> special_;
  bool drops_first_space_ = false;
};

// One thread's use of a tokenizer, with the words that it has met.
class Encoder {
 public:
  explicit Encoder(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  const Tokenizer& tokenizer() const { return tokenizer_; }

  // Appends the ids of `text` to `ids`, without the post-processor's special tokens. Refuses text
  // that is not UTF-8.
  Status Encode(std::string_view text, std::vector<int32_t>& ids, Place place = Place::kFirst);

 private:
  Status Normalize(std::string_view text, Place place, std::vector<int32_t>& ids);
  Status Split(size_t stage, std::string_view text, Place place, std::vector<int32_t>& ids);
  void AddWord(std::string_view word, std::vector<int32_t>& ids);

  const Tokenizer& tokenizer_;
  absl::flat_hash_map<std::string, Range> words_;  // Their places in `word_ids_`.
  std::vector<int32_t> word_ids_;
};

}  // namespace halfstep::text
