#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "common/arithmetic.h"
#include "worker/tokenizer/tokenizer.h"

namespace halfstep::text {

// Finds the tokens that stand for a run of a text's bytes.
//
// A tokenizer may change the text, so places are compared in the text that the tokens spell. The
// length of that does not depend on how the text was cut into tokens.
class TokenPlaces {
 public:
  // `ids` are the tokens of `text`. `encoder` and `text` must outlive the TokenPlaces.
  TokenPlaces(Encoder& encoder, std::string_view text, std::span<const int32_t> ids);

  struct Cover {
    Range tokens;           // Those that overlap the bytes.
    bool overruns = false;  // The last of them goes on past the bytes' end.
  };
  // Returns the tokens that cover `bytes` of the text. The ranges of successive calls must be in
  // order, and not overlap.
  StatusOr<Cover> Find(Range bytes);

 private:
  Status AdvanceTo(int64_t byte);
  StatusOr<int64_t> SpeltLength(Range bytes);

  Encoder& encoder_;
  const std::string_view text_;
  std::vector<int64_t> starts_ = {0};  // Of each token in the spelt text, then its end.
  int64_t byte_ = 0;
  int64_t spelt_ = 0;  // The place of `byte_` in the spelt text.
};

}  // namespace halfstep::text
