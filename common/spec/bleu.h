// Corpus BLEU (Papineni et al., 2002), with the defaults of sacreBLEU (Post, 2018): one reference,
// letter case kept, mteval-v13a's words, and exponential smoothing.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "halfstep/worker/v1/messages.pb.h"

namespace halfstep {

inline constexpr int kLongestNgram = 4;

// `line` is UTF-8.
std::vector<std::string> SplitForBleu(std::string_view line);

// Adds one sentence to `counts`.
void CountNgrams(std::span<const std::string> hypothesis, std::span<const std::string> reference,
                 worker::v1::NgramCounts& counts);
void AddCounts(const worker::v1::NgramCounts& more, worker::v1::NgramCounts& counts);

// From 0 to 100.
double Bleu(const worker::v1::NgramCounts& counts);

}  // namespace halfstep
