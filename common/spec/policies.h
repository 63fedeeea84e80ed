// A loss-scale policy is a row of shared parts and defaults. Code reads the row and never branches
// on the name.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <string_view>

#include "common/recipe.h"
#include "halfstep/v1/job_spec.pb.h"

namespace halfstep {

// Kernels take a scale and its inverse as floats.
inline constexpr double kMinScale = 0x1p-126;
inline constexpr double kMaxScale = 0x1p127;

// The rules and defaults of one value of loss_scale.policy.
struct Policy {
  // What moves the scale.
  enum class Signal : uint8_t { kNothing, kOverflows, kPeak };
  // Which overflows make it back off.
  enum class Patience : uint8_t { kNone, kHysteresis, kTolerance };
  // What happens at loss_scale.min.
  enum class Floor : uint8_t { kStays, kFailsOnReaching, kFailsOnLeaving };

  std::string_view name;
  Signal signal = Signal::kOverflows;
  Patience patience = Patience::kNone;
  Floor floor = Floor::kStays;
  int64_t growth_delay = 0;     // Clean attempts, after an overflow, before the window starts.
  bool keeps_a_float = false;   // Which shows when a factor is not a power of two.
  bool has_one_factor = false;  // By default it divides by the growth factor.

  double initial = 65536;
  double min = 0x1p-24;
  double max = kMaxScale;
  int64_t window = 2000;  // 0 for fairseq's, which depends on the micro-batches.
  bool scales_sum = false;
};

// The values of loss_scale.policy. The first is the default.
inline constexpr std::array kPolicies = {
    Policy{.name = "adaptive", .signal = Policy::Signal::kPeak, .window = 100},
    Policy{.name = "static", .signal = Policy::Signal::kNothing},
    Policy{.name = "torch", .keeps_a_float = true},
    Policy{.name = "apex", .max = 0x1p24},
    Policy{.name = "fairseq",
           .patience = Policy::Patience::kTolerance,
           .floor = Policy::Floor::kFailsOnReaching,
           .has_one_factor = true,
           .initial = 128,
           .min = 1e-4,
           .window = 0,
           .scales_sum = true},
    Policy{.name = "megatron",
           .patience = Policy::Patience::kHysteresis,
           .keeps_a_float = true,
           .initial = 0x1p32,
           .min = 1,
           .window = 1000},
    Policy{.name = "deepspeed",
           .patience = Policy::Patience::kHysteresis,
           .floor = Policy::Floor::kFailsOnLeaving,
           .growth_delay = 1,
           .has_one_factor = true,
           .min = 1,
           .window = 1000},
};

// Returns the largest power-of-two scale that leaves `margin` powers of two between the scaled
// `peak` and FP16 overflow.
inline double ScaleBelowOverflow(double peak, double margin) {
  return std::exp2(std::floor(std::log2(LargestOf(DType::kF16) / peak) - margin));
}

// Returns the policy that `spec` names, or else implies. Returns null for a name that is not known.
const Policy* PolicyOf(const v1::LossScaleSpec& spec);

}  // namespace halfstep
