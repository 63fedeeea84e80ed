// Byte-pair encoding: a word's symbols merge, always at the neighbours of the lowest rank.

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "worker/tokenizer/stages.h"
#include "worker/tokenizer/unicode.h"

namespace halfstep::text {
namespace {

constexpr int32_t kNoSymbol = -1;

class Bpe {
 public:
  Status Read(const nlohmann::json& model, std::shared_ptr<const Vocabulary> vocabulary,
              bool byte_level) {
    vocabulary_ = std::move(vocabulary);
    byte_level_ = byte_level;
    for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
      const nlohmann::json value = model.value(key, nlohmann::json());
      if (!value.is_null() && value != 0 && value != nlohmann::json(""))
        return Unsupported("model's", key);
    }
    if (const nlohmann::json unknown = model.value("unk_token", nlohmann::json());
        !unknown.is_null())
      unknown_ = IdOf(unknown.get<std::string>());
    fuses_unknown_ = model.value("fuse_unk", false);
    takes_whole_words_ = model.value("ignore_merges", false);
    const bool falls_back = model.value("byte_fallback", false);
    for (size_t byte = 0; byte < bytes_.size(); ++byte) {
      bytes_[byte] = byte_level   ? IdOf(std::string(1, static_cast<char>(byte)))
                     : falls_back ? IdOf(fmt::format("<0x{:02X}>", byte))
                                  : kNoSymbol;
    }
    return ReadMerges(model.at("merges"));
  }

  void Encode(std::string_view word, std::vector<int32_t>& ids) const {
    if (const int32_t whole = takes_whole_words_ ? IdOf(word) : kNoSymbol; whole != kNoSymbol)
      return ids.push_back(whole);
    const size_t first = ids.size();
    Spell(word, ids);
    ids.resize(first + Merge(std::span(ids).subspan(first)));
  }

 private:
  struct Rule {
    uint32_t rank;
    int32_t merged;
  };
  struct Links {
    int32_t before;
    int32_t after;
  };

  static uint64_t KeyOf(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

  int32_t IdOf(std::string_view text) const {
    const int32_t* id = Find(*vocabulary_, text);
    return id == nullptr ? kNoSymbol : *id;
  }

  Status ReadMerges(const nlohmann::json& merges) {
    rules_.reserve(merges.size());
    for (uint32_t rank = 0; rank < merges.size(); ++rank) {
      // "a b", or since tokenizers 0.20 ["a", "b"].
      const nlohmann::json& merge = merges.at(rank);
      std::string left = merge.is_string() ? merge : merge.at(0);
      const size_t space = std::min(left.find(' '), left.size() - 1);
      std::string right =
          merge.is_string() ? left.substr(space + 1) : merge.at(1).get<std::string>();
      if (merge.is_string()) left.resize(std::min(space, left.size()));
      if (byte_level_) std::tie(left, right) = std::pair(BytesOfToken(left), BytesOfToken(right));
      const std::array ids = {IdOf(left), IdOf(right), IdOf(left + right)};
      if (std::ranges::count(ids, kNoSymbol) > 0)
        return Invalid("its merge {} has a token that is not in its vocabulary", merge.dump());
      rules_[KeyOf(ids[0], ids[1])] = {rank, ids[2]};
    }
    return OkStatus();
  }

  // A character that the vocabulary lacks becomes its bytes, or else the unknown token, or nothing.
  void Spell(std::string_view word, std::vector<int32_t>& ids) const {
    const auto of_byte = [this](char byte) { return bytes_[static_cast<unsigned char>(byte)]; };
    // As in `tokenizers`, the unknown token waits for the end of a run, and bytes go before it.
    bool owes_unknown = false;
    const auto settle = [&] {
      if (std::exchange(owes_unknown, false)) ids.push_back(unknown_);
    };
    while (!word.empty()) {
      const std::string_view symbol = word.substr(0, byte_level_ ? 1 : LengthOfCharacter(word[0]));
      word.remove_prefix(symbol.size());
      if (const int32_t id = byte_level_ ? of_byte(symbol[0]) : IdOf(symbol); id != kNoSymbol) {
        settle();
        ids.push_back(id);
      } else if (std::ranges::count(symbol, kNoSymbol, of_byte) == 0) {
        for (const char byte : symbol) ids.push_back(of_byte(byte));
      } else if (unknown_ != kNoSymbol) {
        if (!fuses_unknown_) settle();
        owes_unknown = true;
      }
    }
    settle();
  }

  // Returns how many are left, at the front. The heap keeps a long word's time near linear.
  size_t Merge(std::span<int32_t> symbols) const {
    thread_local std::vector<Links> links;
    thread_local std::vector<uint64_t> heap;  // Of a rank and a place, some of them out of date.
    const auto size = static_cast<int32_t>(symbols.size());
    const auto rule_at = [&](int32_t place) -> const Rule* {
      if (place < 0 || links[place].after == size || symbols[place] == kNoSymbol) return nullptr;
      const auto rule = rules_.find(KeyOf(symbols[place], symbols[links[place].after]));
      return rule == rules_.end() ? nullptr : &rule->second;
    };
    const auto offer = [&](int32_t place) {
      const Rule* rule = rule_at(place);
      if (rule == nullptr) return;
      heap.push_back(KeyOf(rule->rank, place));
      std::ranges::push_heap(heap, std::greater());
    };
    links.resize(size);
    for (int32_t place = 0; place < size; ++place) links[place] = {place - 1, place + 1};
    for (int32_t place = 0; place < size; ++place) offer(place);
    while (!heap.empty()) {
      std::ranges::pop_heap(heap, std::greater());
      const uint64_t best = heap.back();
      heap.pop_back();
      const auto place = static_cast<int32_t>(best & 0xffffffffU);
      const Rule* rule = rule_at(place);
      if (rule == nullptr || rule->rank != best >> 32) continue;
      symbols[place] = rule->merged;
      symbols[links[place].after] = kNoSymbol;
      links[place].after = links[links[place].after].after;
      if (links[place].after < size) links[links[place].after].before = place;
      offer(links[place].before);
      offer(place);
    }
    return std::ranges::remove(symbols, kNoSymbol).begin() - symbols.begin();
  }

  std::shared_ptr<const Vocabulary> vocabulary_;
  absl::flat_hash_map<uint64_t, Rule> rules_;
  std::array<int32_t, 256> bytes_{};
  int32_t unknown_ = kNoSymbol;
  bool byte_level_ = false;
  bool fuses_unknown_ = false;
  bool takes_whole_words_ = false;
};

}  // namespace

StatusOr<WordModel> ReadBpe(const nlohmann::json& model,
                            std::shared_ptr<const Vocabulary> vocabulary, bool byte_level) {
  auto bpe = std::make_shared<Bpe>();
  HS_RETURN_IF_ERROR(bpe->Read(model, std::move(vocabulary), byte_level));
  return [bpe](std::string_view word, std::vector<int32_t>& ids) { bpe->Encode(word, ids); };
}

}  // namespace halfstep::text
