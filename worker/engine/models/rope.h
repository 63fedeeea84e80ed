#pragma once

#include "worker/engine/models/config_reader.h"
#include "worker/engine/nn/attention.h"

namespace halfstep {

// RopeKeys names the config keys under which transformers 4 keeps a model's RoPE settings.
struct RopeKeys {
  std::string base = "rope_theta";  // The key of the frequencies' base.
  // The key of the fraction of each head that is rotated; empty if the whole head always is.
  std::string rotary_fraction;
};

// Reads the RoPE settings for heads of `head_dim`, as transformers 4 or 5 spells them. The export
// gets the spelling of version 4, which both versions read. Faults stay in `reader`.
nn::RotaryEmbedding ReadRope(ConfigReader& reader, int64_t head_dim, const RopeKeys& keys = {});

}  // namespace halfstep
