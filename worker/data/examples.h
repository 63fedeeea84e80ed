#pragma once

#include <memory>

#include "worker/data/dataset.h"

namespace halfstep {

// A token of an example is its id, and may have these marks.
inline constexpr int32_t kContextMark = 1 << 30;  // The token is read, but never predicted.
inline constexpr int32_t kSecondTypeMark = 1 << 29;
// Returns the id of `token`, without its marks.
constexpr int32_t IdIn(int32_t token) { return token & (kSecondTypeMark - 1); }
// Returns whether `token` is only read, and never predicted.
constexpr bool IsContext(int32_t token) { return (token & kContextMark) != 0; }

// Runs of tokens, before an objective has made inputs and targets of them: windows, documents, or
// sources with their translations. Reading changes nothing.
class Examples {
 public:
  struct Size {
    int64_t tokens = 0;
    int64_t predicted = 0;  // Those that are not context. At least 1.
  };

  virtual ~Examples() = default;

  // Returns the number of examples.
  virtual int64_t size() const = 0;
  // Returns a hash that is equal for equal examples, wherever their files are.
  virtual std::string fingerprint() const = 0;
  // Returns whether all examples have one size, and no context but at their ends.
  virtual bool uniform() const = 0;

  // Returns the token counts of `example`.
  virtual Size SizeOf(int64_t example) const = 0;
  // Reads the marked tokens of `example` into `tokens`.
  virtual Status Read(int64_t example, std::vector<int32_t>& tokens) const = 0;
  // Returns an example's translation as it was written, or an empty string if that was not kept.
  virtual StatusOr<std::string> Reference(int64_t /*example*/) const { return ""; }
  // Returns where an example starts, or nullopt if the examples come from no file.
  virtual std::optional<SampleLocation> Locate(int64_t /*example*/) const { return std::nullopt; }
};

// The tokens of one file, with no marks.
class TokenStream {
 public:
  virtual ~TokenStream() = default;

  virtual int64_t size() const = 0;
  // Fills `out` with the tokens from `first` on, which must exist.
  virtual Status Read(int64_t first, std::span<int32_t> out) const = 0;
  // Returns where token number `token` is in the file.
  virtual SampleLocation Locate(int64_t token) const = 0;
};

}  // namespace halfstep
