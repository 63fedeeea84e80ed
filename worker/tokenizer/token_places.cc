#include "worker/tokenizer/token_places.h"

#include <algorithm>

#include "common/text.h"

namespace halfstep::text {

TokenPlaces::TokenPlaces(Encoder& encoder, std::string_view text, std::span<const int32_t> ids)
    : encoder_(encoder), text_(text) {
  for (const int32_t id : ids)
    starts_.push_back(starts_.back() + std::ssize(encoder.tokenizer().PieceOf(id)));
}

StatusOr<int64_t> TokenPlaces::SpeltLength(Range bytes) {
  std::vector<int32_t> ids;
  HS_RETURN_IF_ERROR(encoder_.Encode(text_.substr(bytes.begin, bytes.size()), ids,
                                     bytes.begin == 0 ? Place::kFirst : Place::kContinued));
  int64_t length = 0;
  for (const int32_t id : ids) length += std::ssize(encoder_.tokenizer().PieceOf(id));
  return length;
}

Status TokenPlaces::AdvanceTo(int64_t byte) {
  // What a tokenizer makes of a text depends on what stands just before it, such as an added token.
  constexpr int64_t kContextBytes = 96;
  const auto character_at = [&](int64_t at) {
    while (at > 0 && at < std::ssize(text_) && IsContinuationByte(text_[at])) --at;
    return at;
  };
  const int64_t context = character_at(std::max<int64_t>(0, byte_ - kContextBytes));
  const int64_t next = std::max(byte_, character_at(byte));
  HS_ASSIGN_OR_RETURN(const int64_t before, SpeltLength({context, byte_}));
  HS_ASSIGN_OR_RETURN(const int64_t after, SpeltLength({context, next}));
  spelt_ = std::clamp<int64_t>(spelt_ + after - before, 0, starts_.back());
  byte_ = next;
  return OkStatus();
}

StatusOr<TokenPlaces::Cover> TokenPlaces::Find(Range bytes) {
  HS_RETURN_IF_ERROR(AdvanceTo(bytes.begin));
  const int64_t first = std::ranges::upper_bound(starts_, spelt_) - starts_.begin() - 1;
  HS_RETURN_IF_ERROR(AdvanceTo(bytes.end));
  const auto end = std::ranges::lower_bound(starts_, spelt_);
  return Cover{{first, std::max(first, end - starts_.begin())}, *end != spelt_};
}

}  // namespace halfstep::text
