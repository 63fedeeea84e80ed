#include "worker/tokenizer/tokenizer.h"

#include <utility>

#include "common/text.h"

namespace halfstep::text {
namespace {

constexpr size_t kMaxWordsKept = 1 << 17;
constexpr size_t kLongestWordKept = 48;

// Appends the ids of the added tokens, and has `between` do the text around them.
template <typename Between>
Status AroundTokens(const AddedTokens& tokens, std::string_view text, Place place,
                    std::vector<int32_t>& ids, const Between& between) {
  while (const std::optional<AddedTokens::Match> match = tokens.Find(text)) {
    if (!match->before.empty()) HS_RETURN_IF_ERROR(between(match->before, place));
    ids.push_back(match->id);
    text = match->after;
    place = Place::kLater;
  }
  return text.empty() ? OkStatus() : between(text, place);
}

}  // namespace

Tokenizer Tokenizer::Bytes() {
  Tokenizer tokenizer;
  tokenizer.is_bytes_ = true;
  for (int byte = 0; byte < 256; ++byte) tokenizer.pieces_.emplace_back(1, static_cast<char>(byte));
  tokenizer.special_.resize(256);
  return tokenizer;
}

std::optional<int32_t> Tokenizer::IdOf(std::string_view token) const {
  const int32_t* id = Find(added_, token);
  if (id == nullptr) id = Find(*vocabulary_, token);
  return id == nullptr ? std::nullopt : std::optional(*id);
}

std::string Tokenizer::Decode(std::span<const int32_t> ids, bool continues) const {
  std::string text;
  for (const int32_t id : ids) {
    if (!IsSpecial(id)) text += PieceOf(id);
  }
  if (drops_first_space_ && !continues && text.starts_with(' ')) text.erase(0, 1);
  return RepairUtf8(text);
}

Status Encoder::Encode(std::string_view text, std::vector<int32_t>& ids, Place place) {
  if (tokenizer_.is_bytes_) {
    for (const char byte : text) ids.push_back(static_cast<unsigned char>(byte));
    return OkStatus();
  }
  if (!IsUtf8(text))
    return Invalid("is not UTF-8; convert the file, as with `iconv -f latin1 -t UTF-8`");
  return AroundTokens(tokenizer_.raw_tokens_, text, place, ids,
                      [&](std::string_view piece, Place at) { return Normalize(piece, at, ids); });
}

Status Encoder::Normalize(std::string_view text, Place place, std::vector<int32_t>& ids) {
  std::string normal(text);
  for (const Normalizer& normalizer : tokenizer_.normalizers_)
    HS_RETURN_IF_ERROR(normalizer(normal, place));
  return AroundTokens(tokenizer_.normalized_tokens_, normal, place, ids,
                      [&](std::string_view piece, Place at) { return Split(0, piece, at, ids); });
}

Status Encoder::Split(size_t stage, std::string_view text, Place place, std::vector<int32_t>& ids) {
  if (stage == tokenizer_.splitters_.stages.size()) {
    AddWord(text, ids);
    return OkStatus();
  }
  Place next = place;
  return tokenizer_.splitters_.stages[stage](text, place, [&](std::string_view word) {
    return Split(stage + 1, word, std::exchange(next, Place::kLater), ids);
  });
}

void Encoder::AddWord(std::string_view word, std::vector<int32_t>& ids) {
  if (word.size() > kLongestWordKept) return tokenizer_.model_(word, ids);
  if (words_.size() == kMaxWordsKept) {
    words_.clear();
    word_ids_.clear();
  }
  const auto [entry, is_new] = words_.try_emplace(absl::string_view(word.data(), word.size()));
  if (is_new) {
    entry->second.begin = std::ssize(word_ids_);
    tokenizer_.model_(word, word_ids_);
    entry->second.end = std::ssize(word_ids_);
  }
  ids.insert(ids.end(), word_ids_.begin() + entry->second.begin,
             word_ids_.begin() + entry->second.end);
}

}  // namespace halfstep::text
