// Counter-based random numbers: every value is a pure function of a key and a position, so there
// is no generator state to checkpoint, and no draw depends on which worker or thread makes it.
//
// Checkpoints rely on these functions. A change to one changes how a stored run continues.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace halfstep {

// Scrambles `x` with SplitMix64's output function, a bijection.
constexpr uint64_t Mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

// Derives key number `child` from `key`. The result is independent of `key` and of its other
// children.
constexpr uint64_t ChildKey(uint64_t key, uint64_t child) {
  return Mix64(Mix64(key) + (child + 1) * 0x9e3779b97f4a7c15ULL);
}

// Derives a key from `key` and `name`, such as a parameter's name.
constexpr uint64_t ChildKey(uint64_t key, std::string_view name) {
  for (const char letter : name) key = ChildKey(key, static_cast<unsigned char>(letter));
  return key;
}

// The multipliers of ColumnBits, which vector and GPU kernels repeat.
inline constexpr uint32_t kColumnStep = 0x9e3779b9U;
inline constexpr uint32_t kColumnMixFirst = 0x7feb352dU;
inline constexpr uint32_t kColumnMixSecond = 0x846ca68bU;

// Returns 32 random bits for `column` of the row that `key` stands for. The function uses only
// 32-bit operations, which both vector units and GPUs do at full rate. The high bits are the
// well-mixed ones.
constexpr uint32_t ColumnBits(uint64_t key, uint32_t column) {
  uint32_t x = static_cast<uint32_t>(key) + column * kColumnStep;
  x = (x ^ (x >> 16)) * kColumnMixFirst;
  x ^= static_cast<uint32_t>(key >> 32);
  return (x ^ (x >> 15)) * kColumnMixSecond;
}

// Fills `out` with draws number `first`, `first` + 1, ... under `key` of a normal distribution with
// mean 0 and standard deviation `deviation`.
void FillNormal(uint64_t key, int64_t first, double deviation, std::span<float> out);

// Returns element `index` of the permutation of [0, `size`) that `key` selects, in constant time
// and memory.
int64_t Permute(uint64_t key, int64_t size, int64_t index);

}  // namespace halfstep
