#include "worker/engine/models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace halfstep {
namespace {

// Slows the frequencies down, so that a model takes longer sequences than it first learnt on.
void ApplyRopeScaling(ConfigReader& reader, std::vector<double>& frequencies) {
  nlohmann::json kept;
  const auto keep = [&](const std::string& key, auto value) {
    kept[key] = reader.Remove("rope_scaling." + key);
    return value;
  };
  const auto number = [&](const std::string& key, double fallback) {
    return keep(key, reader.Number("rope_scaling." + key, fallback, 1e-6, 1e9));
  };
  const std::string type = keep("rope_type", reader.Choice("rope_scaling.rope_type", "default",
                                                           {"default", "linear", "llama3"}));
  if (type == "default") return;
  const double factor = number("factor", type == "linear" ? 1 : 8);
  if (type == "linear") {
    for (double& frequency : frequencies) frequency /= factor;
  } else {
    // Llama 3 slows the frequencies that make few turns in the original context, keeps those that
    // make many, and interpolates between the two.
    const double low_freq_factor = number("low_freq_factor", 1);
    const double high_freq_factor = number("high_freq_factor", 4);
    const int64_t original_length =
        keep("original_max_position_embeddings",
             reader.Size("rope_scaling.original_max_position_embeddings", 8192, 1 << 24));
    if (high_freq_factor < low_freq_factor)
      reader.Refuse("rope_scaling.high_freq_factor", "is below low_freq_factor");
    for (double& frequency : frequencies) {
      const double turns =
          static_cast<double>(original_length) * frequency / (2 * std::numbers::pi);
      frequency *= std::lerp(
          1 / factor, 1.0,
          std::clamp((turns - low_freq_factor) / (high_freq_factor - low_freq_factor), 0.0, 1.0));
    }
  }
  reader.Set("rope_scaling", kept);
}

}  // namespace

nn::RotaryEmbedding ReadRope(ConfigReader& reader, int64_t head_dim, const RopeKeys& keys) {
  reader.Alias("rope_parameters", "rope_scaling");
  reader.Flatten("rope_scaling");
  reader.Alias("rope_scaling.type", "rope_scaling.rope_type");
  reader.Alias("rope_scaling.rope_theta", keys.base);
  reader.Alias("rope_scaling.partial_rotary_factor", "partial_rotary_factor");
  if (keys.base != "rope_theta") reader.Alias("rope_theta", keys.base);
  if (keys.rotary_fraction.empty()) {
    reader.Require("partial_rotary_factor", 1);
  } else {
    reader.Alias("partial_rotary_factor", keys.rotary_fraction);
  }
  const double base = reader.Number(keys.base, 10000, 1, 1e12);
  const double fraction =
      keys.rotary_fraction.empty() ? 1 : reader.Number(keys.rotary_fraction, 0.25, 0, 1);
  const auto rotary_dim = static_cast<int64_t>(static_cast<double>(head_dim) * fraction);
  if (rotary_dim % 2 != 0) {
    const char* size_key = reader.Has("head_dim") ? "head_dim" : "num_attention_heads";
    reader.Refuse(
        keys.rotary_fraction.empty() ? size_key : keys.rotary_fraction,
        fmt::format("leaves {} elements of a head to turn, but they turn in pairs", rotary_dim));
  }
  std::vector<double> frequencies(rotary_dim / 2);
  for (size_t pair = 0; pair < frequencies.size(); ++pair)
    frequencies[pair] =
        std::pow(base, -2.0 * static_cast<double>(pair) / static_cast<double>(rotary_dim));
  ApplyRopeScaling(reader, frequencies);
  return nn::RotaryEmbedding(std::vector<float>(frequencies.begin(), frequencies.end()));
}

}  // namespace halfstep
