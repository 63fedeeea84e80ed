#include <algorithm>
#include <cmath>

#include "worker/engine/generate/search.h"

namespace halfstep {
namespace {

int32_t Draw(std::span<const float> logits, const SamplingOptions& options, uint64_t bits) {
  const auto best = static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin());
  if (options.temperature == 0) return best;
  Ids candidates(logits.size());
  for (size_t id = 0; id < candidates.size(); ++id) candidates[id] = static_cast<int32_t>(id);
  if (options.top_k > 0 && options.top_k < std::ssize(logits)) {
    std::ranges::partial_sort(candidates, candidates.begin() + options.top_k, {},
                              [&](int32_t id) { return std::pair(-logits[id], id); });
    candidates.resize(options.top_k);
  }
  std::vector<double> sums(candidates.size());
  double sum = 0;
  for (size_t i = 0; i < sums.size(); ++i)
    sums[i] = sum += std::exp((logits[candidates[i]] - logits[best]) / options.temperature);
  const auto drawn =
      std::ranges::upper_bound(sums, static_cast<double>(bits >> 11) * 0x1p-53 * sum);
  return drawn == sums.end() ? best : candidates[drawn - sums.begin()];
}

}  // namespace

StatusOr<Ids> Sample(Decoder& decoder, const Ids& prompt, const SamplingOptions& options) {
  const int64_t token_limit =
      std::min(options.max_tokens, decoder.model().positions - std::ssize(prompt) + 1);
  HS_RETURN_IF_ERROR(decoder.Begin(prompt, 1, token_limit));
  Ids tokens;
  while (true) {
    const int32_t token = Draw(decoder.logits(0), options, ChildKey(options.key, tokens.size()));
    if (std::ranges::count(options.stops, token) > 0) return tokens;
    tokens.push_back(token);
    if (std::ssize(tokens) == token_limit) return tokens;
    HS_RETURN_IF_ERROR(decoder.Step({&token, 1}, Ids{0}));
  }
}

}  // namespace halfstep
