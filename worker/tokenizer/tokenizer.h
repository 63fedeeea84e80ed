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
  // What stands around one text or two: special tokens, and the texts themselves.
  struct Slot {
    static constexpr int32_t kFirstText = -1;
    static constexpr int32_t kSecondText = -2;
    int32_t id = kFirstText;
    int32_t type = 0;
  };
  using Frame = std::vector<Slot>;

  // Each byte is its own token. It takes any bytes.
  static Tokenizer Bytes();
  // From the text of a tokenizer.json.
  static StatusOr<Tokenizer> Parse(std::string_view json);
  static StatusOr<Tokenizer> FromJson(const nlohmann::json& json);

  bool is_bytes() const { return is_bytes_; }
  // Above every id.
  int32_t size() const { return static_cast<int32_t>(pieces_.size()); }
  std::optional<int32_t> IdOf(std::string_view token) const;
  bool IsSpecial(int32_t id) const { return id < size() && special_[id]; }
  // Whether it is found in a text as it stands, as special tokens are.
  bool IsAdded(int32_t id) const { return added_ids_.contains(id); }
  const std::set<int32_t>& added_ids() const { return added_ids_; }
  // Whether it stands for white space alone.
  bool IsBlank(int32_t id) const {
    return PieceOf(id).find_first_not_of(" \t\r\n") == std::string_view::npos;
  }
  const Frame& single_frame() const { return single_frame_; }
  const Frame& pair_frame() const { return pair_frame_; }

  // The bytes that a token stands for within a text.
  std::string_view PieceOf(int32_t id) const {
    return id < size() ? std::string_view(pieces_[id]) : "\ufffd";
  }
  // UTF-8, without the special tokens. Unless it `continues` a text, a space that encoding put
  // first is taken off.
  std::string Decode(std::span<const int32_t> ids, bool continues = false) const;

 private:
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

  // Appends the ids of `text`, with no frame. Refuses what is not UTF-8.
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
