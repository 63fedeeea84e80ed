// Corpus BLEU (Papineni et al., 2002), with the defaults of sacreBLEU (Post, 2018): one reference,
// letter case kept, mteval-v13a's words, and exponential smoothing.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace halfstep {

// BLEU counts n-grams up to this length.
inline constexpr int kLongestNgram = 4;

// What BLEU is computed from. The counts of several sentences add up.
struct NgramCounts {
  std::array<int64_t, kLongestNgram>
      matches{};                                // The hypotheses' n-grams that the references have.
  std::array<int64_t, kLongestNgram> totals{};  // All of the hypotheses' n-grams.
  int64_t reference_length = 0;
};

// The words of `line`, which is UTF-8.
std::vector<std::string> SplitForBleu(std::string_view line);

// Adds one sentence to `counts`.
void CountNgrams(std::span<const std::string> hypothesis, std::span<const std::string> reference,
                 NgramCounts& counts);

// The score, from 0 to 100.
double Bleu(const NgramCounts& counts);

}  // namespace halfstep
