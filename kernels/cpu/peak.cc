// The rate of the register tile alone, which no matrix product can pass.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/peak.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come before the other headers.

#include <chrono>

#include "kernels/cpu/amx.h"
#include "kernels/cpu/entry_points.h"
#include "kernels/cpu/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {
namespace {

constexpr int kRows = 6;
constexpr int64_t kDepth = 512;
constexpr int64_t kTilesPerTask = 200;

template <Right kRight>
HWY_NOINLINE void RunTile(const Product& tile) {
  MultiplyTile<kRows, kTileVectors, kRight>(tile);
}

// Returns the operations that it has done.
int64_t Exercise(const Method& method, Scratch& scratch) {
  if (method.on_amx()) {
    const AmxScope amx(method);
    // An FP16 product takes four of BF16.
    return ExerciseAmx(20'000) / (method.format == Format::kSplit ? 4 : 1);
  }
  const bool pairs = method.format == Format::kPairs;
  float* zeros = scratch.Floats(kDepth * kRows + kTileColumns);
  std::fill_n(zeros, kDepth * kRows + kTileColumns, 0.0F);
  const Product tile{zeros,        1,      kRows, zeros, 0, scratch.Floats(kRows * kTileColumns),
                     kTileColumns, kDepth, false};
  for (int64_t i = 0; i < kTilesPerTask; ++i)
    pairs ? RunTile<Right::kPairs>(tile) : RunTile<Right::kSingles>(tile);
  return (pairs ? 4 : 2) * kTilesPerTask * kRows * kTileColumns * kDepth;
}

double MeasurePeak(DType dtype, ThreadPool& pool) {
  const Method method = MethodFor(dtype);
  double best = 0;
  for (int round = 0; round < 20; ++round) {
    std::atomic<int64_t> operations = 0;
    const auto start = std::chrono::steady_clock::now();
    pool.Run(int64_t{8} * pool.threads(), [&](int64_t /*task*/, Scratch& scratch) HWY_ATTR {
      operations += Exercise(method, scratch);
    });
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best = std::max(best, static_cast<double>(operations) / time.count());
  }
  return best;
}

}  // namespace
}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfstep::cpu {
HWY_EXPORT(MeasurePeak);
double MeasurePeakFlops(DType dtype, ThreadPool& pool) {
  return HWY_DYNAMIC_DISPATCH(MeasurePeak)(dtype, pool);
}
}  // namespace halfstep::cpu
#endif
