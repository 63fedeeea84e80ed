// The ways to choose tokens.
#pragma once

#include "worker/engine/generate/decoder.h"

namespace halfstep {

struct SamplingOptions {
  int64_t most_tokens = 1;
  double temperature = 0;  // 0 takes the likeliest.
  int64_t top_k = 0;       // 0 for all.
  Ids stops;
  uint64_t key = 0;  // All that is random comes from it.
};

// The new tokens, without the one that stopped them. They also stop where the model's positions do.
// `prompt` is not empty, and fits in those.
StatusOr<Ids> Sample(Decoder& decoder, const Ids& prompt, const SamplingOptions& options);

struct BeamOptions {
  int64_t beams = 1;
  double length_penalty = 1;
  int64_t most_tokens = 0;  // 0 for twice the source's, and ten.
  Ids start;                // What every translation begins with.
  int32_t end = 0;
  int64_t max_sentences = INT32_MAX;  // In one batch.
};

// The best translation of each source, without its start and its end. One is done when it has as
// many finished hypotheses as beams, and the best open one is no better at its present length.
StatusOr<std::vector<Ids>> SearchBeams(Decoder& decoder, std::span<const Ids> sources,
                                       const BeamOptions& options);

// Deals things of these lengths into batches for SearchBeams, with like lengths together.
std::vector<std::vector<int64_t>> BatchByLength(std::span<const int64_t> lengths,
                                                const Model& model, const BeamOptions& options);

}  // namespace halfstep
