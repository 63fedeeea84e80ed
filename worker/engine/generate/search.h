// The ways to choose tokens.
#pragma once

#include "worker/engine/generate/decoder.h"

namespace halfstep {

// The settings of Sample. Generation ends at any token in `stops`.
struct SamplingOptions {
  int64_t max_tokens = 1;
  double temperature = 0;  // 0 takes the likeliest.
  int64_t top_k = 0;       // 0 for all.
  Ids stops;
  uint64_t key = 0;  // All that is random comes from it.
};

// Continues `prompt`, and returns the new tokens without the stop token. Generation also ends where
// the model's positions do. `prompt` must not be empty, and must fit those positions.
StatusOr<Ids> Sample(Decoder& decoder, const Ids& prompt, const SamplingOptions& options);

// The settings of SearchBeams. `end` is the token that finishes a translation.
struct BeamOptions {
  int64_t beams = 1;
  double length_penalty = 1;
  int64_t max_tokens = 0;  // 0 means 2 * the source's length + 10.
  Ids start;               // What every translation begins with.
  int32_t end = 0;
  int64_t max_sentences = INT32_MAX;  // In one batch.
};

// Returns the best translation of each of `sources`, without its start and end tokens. A search
// ends when it has as many finished hypotheses as beams, and the best open one is no better at its
// present length.
StatusOr<std::vector<Ids>> SearchBeams(Decoder& decoder, std::span<const Ids> sources,
                                       const BeamOptions& options);

// Groups the indices of `lengths` into batches for SearchBeams, with similar lengths together.
std::vector<std::vector<int64_t>> BatchByLength(std::span<const int64_t> lengths,
                                                const Model& model, const BeamOptions& options);

}  // namespace halfstep
