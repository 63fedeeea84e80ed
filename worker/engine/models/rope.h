#pragma once

#include "worker/engine/models/config_reader.h"
#include "worker/engine/nn/attention.h"

namespace halfstep {

// The keys under which transformers 4 keeps a model's rotary settings.
struct RopeKeys {
  std::string base = "rope_theta";
  std::string share;  // Of a head that turns; empty if all of it does.
};

// Reads them as transformers 4 or 5 spells them, and leaves the spelling of 4, which both read.
nn::RotaryAngles ReadRope(ConfigReader& reader, int64_t head_size, const RopeKeys& keys = {});

}  // namespace halfstep
