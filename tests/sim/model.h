// Training, with hashes for numbers. As under `precision.reduce: exact`, a gradient is a sum that
// does not depend on who added what, and any difference in what went into a step shows for ever.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "common/spec/parallel_rank.h"
#include "halfstep/worker/v1/messages.pb.h"

namespace halfstep::sim {

inline uint64_t Mix(uint64_t a, uint64_t b) {
  uint64_t x = (a ^ (a >> 31)) * 0x9e3779b97f4a7c15 + b;
  x = (x ^ (x >> 29)) * 0xbf58476d1ce4e5b9;
  return x ^ (x >> 32);
}

// Some of a state of kUnits, which any number of workers here divides.
struct Part {
  static constexpr int kUnits = 5040;
  static Part Of(const ParallelRank& role) {
    return {kUnits * role.part() / role.parts(), kUnits * (role.part() + 1) / role.parts()};
  }

  int begin = 0;
  int end = kUnits;

  auto operator<=>(const Part&) const = default;
};

// Every part of a state has the bits of the whole.
struct Weights {
  uint64_t bits = 0;
  int64_t step = 0;
  int64_t next_sample = 0;  // After the last that went into them.
  bool corrupt = false;     // Known only to the referee.
  bool diverged = false;    // They have learnt the poisonous sample, and their loss is high.
  Part part;

  bool operator==(const Weights&) const = default;
};

struct Gradient {
  uint64_t bits = 0;
  int64_t first_sample = 0;
  int64_t samples = 0;
  double peak = 0;  // Scaled.
  bool corrupt = false;
  bool spikes = false;         // It has a sample whose gradient is far larger than most.
  bool poisons = false;        // It has the sample from which the loss does not recover.
  bool miscalculated = false;  // Known only to the referee.

  bool overflowed() const { return peak > 65504; }
  void Add(const Gradient& other) {
    bits += other.bits;
    samples += other.samples;
    peak = std::max(peak, other.peak);
    corrupt |= other.corrupt;
    spikes |= other.spikes;
    poisons |= other.poisons;
    miscalculated |= other.miscalculated;
  }
};

// One lane's share. One sample in forty has a gradient that overflows at the usual scale, and one
// in 25 of the later ones is a spike.
inline Gradient Backward(const Weights& weights, const worker::v1::TrainTask& task,
                         const ParallelRank& role) {
  constexpr uint64_t kPoison = 135;
  Gradient gradient{.first_sample = task.first_sample()};
  for (int i = 0; i < task.samples(); ++i) {
    const int slice = i / task.micro_size();
    if (task.is_spot_check()
            ? slice > 0
            : slice % role.dp_size != (role.dp_rank + task.rotation()) % role.dp_size)
      continue;
    const auto sample = static_cast<uint64_t>(task.first_sample() + i);
    const uint64_t bits =
        Mix(Mix(weights.bits, sample), std::bit_cast<uint64_t>(task.loss_scale()));
    gradient.Add({bits, 0, 1, task.loss_scale() * (Mix(sample, 1) % 40 == 0 ? 4 : 0.1),
                  weights.corrupt, (Mix(sample, 2) % 25 == 0 && sample > 125) || sample == kPoison,
                  sample == kPoison});
  }
  return gradient;
}

inline Weights Updated(const Weights& weights, const Gradient& gradient,
                       const worker::v1::Decision& decision) {
  return {Mix(Mix(weights.bits, gradient.bits), std::bit_cast<uint64_t>(decision.lr())),
          weights.step + 1,
          gradient.first_sample + gradient.samples,
          weights.corrupt || gradient.corrupt,
          weights.diverged || gradient.poisons,
          weights.part};
}

}  // namespace halfstep::sim
