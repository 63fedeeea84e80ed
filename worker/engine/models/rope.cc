#include "worker/engine/models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace halfstep {
namespace {

// Slows the frequencies down, so that a model takes longer sequences than it first learnt on.
void Stretch(ConfigReader& reader, std::vector<double>& frequencies) {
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
    // By the turns that each made in a first sequence: few are slowed, many are kept.
    const double few = number("low_freq_factor", 1);
    const double many = number("high_freq_factor", 4);
    const int64_t first_length =
        keep("original_max_position_embeddings",
             reader.Size("rope_scaling.original_max_position_embeddings", 8192, 1 << 24));
    if (many < few) reader.Refuse("rope_scaling.high_freq_factor", "is below low_freq_factor");
    for (double& frequency : frequencies) {
      const double turns = static_cast<double>(first_length) * frequency / (2 * std::numbers::pi);
      frequency *= std::lerp(1 / factor, 1.0, std::clamp((turns - few) / (many - few), 0.0, 1.0));
    }
  }
  reader.Set("rope_scaling", kept);
}

}  // namespace

nn::RotaryAngles ReadRope(ConfigReader& reader, int64_t head_size, const RopeKeys& keys) {
  reader.Alias("rope_parameters", "rope_scaling");
  reader.Flatten("rope_scaling");
  reader.Alias("rope_scaling.type", "rope_scaling.rope_type");
  reader.Alias("rope_scaling.rope_theta", keys.base);
  reader.Alias("rope_scaling.partial_rotary_factor", "partial_rotary_factor");
  if (keys.base != "rope_theta") reader.Alias("rope_theta", keys.base);
  if (keys.share.empty()) {
    reader.Require("partial_rotary_factor", 1);
  } else {
    reader.Alias("partial_rotary_factor", keys.share);
  }
  const double base = reader.Number(keys.base, 10000, 1, 1e12);
  const double share = keys.share.empty() ? 1 : reader.Number(keys.share, 0.25, 0, 1);
  const auto turning = static_cast<int64_t>(static_cast<double>(head_size) * share);
  if (turning % 2 != 0) {
    reader.Refuse(
        keys.share.empty() ? "num_attention_heads" : keys.share,
        fmt::format("leaves {} elements of a head to turn, but they turn in pairs", turning));
  }
  std::vector<double> frequencies(turning / 2);
  for (size_t pair = 0; pair < frequencies.size(); ++pair)
    frequencies[pair] =
        std::pow(base, -2.0 * static_cast<double>(pair) / static_cast<double>(turning));
  Stretch(reader, frequencies);
  return nn::RotaryAngles(std::vector<float>(frequencies.begin(), frequencies.end()));
}

}  // namespace halfstep
