#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

namespace halfstep {

// Counts of what was cut, left out or otherwise noticed while text was tokenised.
struct Tally {
  static constexpr size_t kMaxUnusedFields = 8;

  int64_t cut = 0;
  int64_t cut_tokens = 0;
  int64_t empty = 0;     // Examples left out for having nothing to predict.
  int64_t too_long = 0;  // Examples left out for their length.
  int64_t chats = 0;
  // Examples or files, other than chats, that the rules before kDataRules read otherwise.
  int64_t reread = 0;
  std::set<std::string> unused_fields;  // Those that look like content or a label.
  std::set<int32_t> added_tokens;       // Those of the tokenizer's that the examples hold.

  // Merges `more` into this tally.
  void Add(const Tally& more) {
    cut += more.cut;
    cut_tokens += more.cut_tokens;
    empty += more.empty;
    too_long += more.too_long;
    chats += more.chats;
    reread += more.reread;
    for (const std::string& field : more.unused_fields) {
      if (unused_fields.size() < kMaxUnusedFields) unused_fields.insert(field);
    }
    added_tokens.insert(more.added_tokens.begin(), more.added_tokens.end());
  }
};

// What opening a set of files has shown.
struct CorpusFindings {
  std::vector<std::string> notes;  // For people.
  Tally tally;
};

}  // namespace halfstep
