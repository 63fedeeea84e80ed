// Tokenised text on disk, so that it is made once and read in place. docs/formats.md has the
// layout.
#pragma once

#include <absl/functional/function_ref.h>

#include <array>

#include "common/checked_file.h"
#include "common/checksum.h"
#include "worker/data/examples.h"
#include "worker/data/progress.h"
#include "worker/data/tally.h"

namespace halfstep {

// An example, or a piece of a stream of text.
struct Record {
  int64_t begin = 0;  // Among the cache's words.
  int64_t offset_bytes = 0;
  int64_t line = 0;
  int32_t tokens = 0;
  int32_t predicted = 0;
  int64_t reference_bytes = 0;  // These follow the tokens, filled up to a whole word.
};

// A run of records. Their `begin` counts from its own first word.
struct TokenBlock {
  std::vector<int32_t> words;
  std::vector<Record> records;
  Tally tally;
};

// What a file from `halfstep prepare` was made for.
struct Preparation {
  std::string task;
  int64_t sequence_length = 0;
  int64_t vocabulary = 0;  // One more than its largest id.
  bool windows = false;    // Its examples are cut from one text, and all have one size.
};

// One cache file, open for reading. RecordAt, Read and ReferenceOf refuse a file that has changed
// since it was opened.
class TokenCache {
 public:
  // Appends `block` to the cache that is being made.
  using Sink = absl::FunctionRef<Status(const TokenBlock& block)>;

  // Opens the cache `key` in `folder`. If the cache is missing or damaged, `make` fills it first.
  // Of the processes that want one cache at once, one makes it and the others wait.
  static StatusOr<TokenCache> Open(const Path& folder, const std::string& key, int64_t vocabulary,
                                   LoadProgress& progress, absl::FunctionRef<Status(Sink)> make);

  // Returns whether the file `path` ends as a cache does, and so came from `halfstep prepare`.
  static bool IsPrepared(const Path& path);
  // Opens such a file.
  static StatusOr<TokenCache> OpenPrepared(const Path& path, int64_t vocabulary,
                                           LoadProgress& progress);

  // Returns what `halfstep prepare` has said of its file.
  const Preparation& preparation() const { return preparation_; }
  // Returns the number of 32-bit words that hold tokens and references.
  int64_t words() const { return footer_.words; }
  // Returns the number of records.
  int64_t records() const { return footer_.records; }
  const Tally& tally() const { return tally_; }
  // Returns a hash of the cache's words.
  std::string fingerprint() const {
    return {footer_.fingerprint.begin(), footer_.fingerprint.end()};
  }

  // Returns record number `index`.
  StatusOr<Record> RecordAt(int64_t index) const;
  // Fills `out` with the words from `first_word` on.
  Status Read(int64_t first_word, std::span<int32_t> out) const;
  // Returns the reference translation that is stored after the tokens of `record`.
  StatusOr<std::string> ReferenceOf(const Record& record) const;
  // Returns the error for a cache whose content is wrong.
  Status Damaged() const;

 private:
  struct Footer {
    int64_t words = 0;
    int64_t records = 0;
    int64_t tally_bytes = 0;
    std::array<char, 16> fingerprint{};
    std::array<char, 16> checksum{};  // Of all the bytes before it.
    int64_t version = 2;
    std::array<char, 8> magic = {'H', 'S', 'T', 'O', 'K', 'E', 'N', 'S'};
  };

  static StatusOr<TokenCache> Load(const Path& path, int64_t vocabulary, LoadProgress& progress,
                                   bool is_prepared = false);
  Status Verify(LoadProgress& progress) const;
  static Status Write(const Path& path, absl::FunctionRef<Status(Sink)> make);

  CheckedFile file_;
  Footer footer_;
  Tally tally_;
  Preparation preparation_;
  bool is_prepared_ = false;
  int64_t vocabulary_ = 0;
};

}  // namespace halfstep
