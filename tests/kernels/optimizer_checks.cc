#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "tests/kernels/checks.h"
#include "tests/kernels/oracle.h"

namespace halfstep::testing {
namespace {

// Chunks of a flat buffer of 34,000 elements, with gaps between them.
const std::vector<kernels::Chunk> kChunks = {
    {0, 1, 0.1F}, {128, 77, 0}, {256, 32768, 0.5F, 3}, {33024, 512, 0.5F}};
constexpr int64_t kFlatSize = 34'000;

Tensor ChunkTable(Rig& rig) {
  return Tensor::Dense(rig.Row(DType::kI64, kChunks).data, DType::kI64, std::ssize(kChunks),
                       kernels::kChunkColumns);
}

// The checksum of the state as it now is on the device.
uint64_t ChecksumOfState(Rig& rig, const kernels::OptimizerUpdate& args) {
  const std::array state = {rig.Get(args.master), rig.Get(args.first_moment),
                            rig.Get(args.second_moment)};
  uint32_t sum = 0;
  for (const kernels::Chunk& chunk : kChunks) {
    for (int64_t i = chunk.begin; i < chunk.begin + chunk.size; ++i) {
      const auto bits = [&](int part) {
        return std::bit_cast<uint32_t>(static_cast<float>(state[part].OrZero(0, i)));
      };
      sum += kernels::StateTerm(static_cast<uint32_t>(i), bits(0), bits(1), bits(2));
    }
  }
  return sum;
}

void RunAndCheckChecksums(Rig& rig, kernels::OptimizerUpdate args) {
  args.checksums = rig.Row(DType::kI64, std::vector<int64_t>(2));
  const uint64_t before = ChecksumOfState(rig, args);
  rig.device().Run(args);
  std::array<uint64_t, 2> sums{};
  EXPECT_TRUE(rig.device().Download(args.checksums, std::as_writable_bytes(std::span(sums))).ok());
  EXPECT_EQ(sums, (std::array{before, ChecksumOfState(rig, args)}));
}

void CheckOptimizer(Rig& rig, kernels::UpdateRule rule, double beta1) {
  const bool sgd = rule == kernels::UpdateRule::kSgd;
  const kernels::OptimizerUpdate args{
      .rule = rule,
      .chunks = ChunkTable(rig),
      .gradient = rig.Normal(kF32, 1, kFlatSize, 1024),
      .gradient_scale = 0.7F / 1024,
      .learning_rate = 0.05F,
      .beta1 = beta1,
      .beta2 = 0.999,
      .epsilon = 1e-3F,
      .step = 3,
      .master = rig.Normal(kF32, 1, kFlatSize),
      .first_moment = beta1 > 0 ? rig.Normal(kF32, 1, kFlatSize) : Tensor{},
      .second_moment = sgd ? Tensor{} : rig.Normal(kF32, 1, kFlatSize, 0.001, 0.01),
      .weights = rig.dtype() == kF32 ? Tensor{} : rig.Normal(1, kFlatSize),
      .peaks = rig.Output(kF32, std::ssize(kChunks), 1)};
  const Matrix gradient = rig.Get(args.gradient);
  Matrix master = rig.Get(args.master);
  Matrix first = rig.Get(args.first_moment);
  Matrix second = rig.Get(args.second_moment);
  Matrix weights = rig.Get(args.weights);
  Matrix peaks(std::ssize(kChunks), 1);
  for (const kernels::Chunk& chunk : kChunks) {
    double& peak = peaks(&chunk - kChunks.data(), 0);
    for (int64_t i = chunk.begin; i < chunk.begin + chunk.size; ++i) {
      const oracle::Element next = oracle::Update(
          args, chunk, gradient(0, i), {master(0, i), first.OrZero(0, i), second.OrZero(0, i)});
      master(0, i) = next.weight;
      peak = std::max(peak, std::abs(next.weight));
      if (args.first_moment) first(0, i) = next.first;
      if (args.second_moment) second(0, i) = next.second;
      if (args.weights) weights(0, i) = next.weight;
    }
  }
  RunAndCheckChecksums(rig, args);
  rig.Expect(args.master, master, 2e-6);
  rig.Expect(args.peaks, peaks, 2e-6);
  if (args.first_moment) rig.Expect(args.first_moment, first, 2e-6);
  if (args.second_moment) rig.Expect(args.second_moment, second, 2e-6);
  if (args.weights) rig.Expect(args.weights, weights, 2e-6);
}

}  // namespace

void CheckGradientStatistics(Rig& rig) {
  const bool narrow = rig.dtype() == DType::kF16;
  Matrix values = rig.Get(rig.Normal(1, kFlatSize, narrow ? 1000 : 1e30));
  values(0, 127) = values(0, 205) = NAN;  // In the gaps.
  const kernels::GradientStatistics args{.gradient = rig.Put(rig.dtype(), values),
                                         .chunks = ChunkTable(rig),
                                         .scale = narrow ? 0x1p-10F : 0x1p-100F,
                                         .out = rig.Output(kF32, std::ssize(kChunks), 2)};
  rig.device().Run(args);
  for (int64_t chunk = 0; chunk < std::ssize(kChunks); ++chunk) {
    double squares = 0;
    double peak = 0;
    for (const double value :
         std::span(values.values).subspan(kChunks[chunk].begin, kChunks[chunk].size)) {
      squares += std::pow(value * args.scale, 2);
      peak = std::max(peak, std::abs(value * args.scale));
    }
    const Matrix out = rig.Get(args.out);
    EXPECT_NEAR(out(chunk, 0), squares, 1e-5 * squares);
    EXPECT_EQ(out(chunk, 1), peak);
  }
  values(0, 204) = NAN;
  values(0, 20'000) = -INFINITY;
  rig.device().Run(
      kernels::GradientStatistics{rig.Put(rig.dtype(), values), args.chunks, args.scale, args.out});
  const Matrix out = rig.Get(args.out);
  for (const int64_t chunk : {0, 1, 2, 3})
    EXPECT_EQ(std::isfinite(out(chunk, 0)), chunk == 0 || chunk == 3);
  EXPECT_TRUE(std::isnan(out(1, 1)));
  EXPECT_EQ(out(2, 1), INFINITY);
}

void CheckOptimizers(Rig& rig) {
  CheckOptimizer(rig, kernels::UpdateRule::kAdamW, 0.9);
  CheckOptimizer(rig, kernels::UpdateRule::kAdam, 0.8);
  CheckOptimizer(rig, kernels::UpdateRule::kSgd, 0.9);
  CheckOptimizer(rig, kernels::UpdateRule::kSgd, 0);
}

void CheckFixedPoint(Rig& rig) {
  constexpr int64_t kSize = 4200;
  constexpr double kUnit = kernels::kFixedPointUnit;
  Matrix values = rig.Get(rig.Normal(kF32, 1, kSize, 1e-3));
  // Ties, the limit, and what lies past it.
  const std::vector<double> edges = {0.5 * kUnit, 1.5 * kUnit, -2.5 * kUnit,
                                     -0x1p17,     0x1.01p17,   -INFINITY};
  for (size_t i = 0; i < edges.size(); ++i) values.values[kSize - 1 - i] = 4 * edges[i];
  const Tensor sums = rig.Row(DType::kI64, std::vector<int64_t>(kSize, 99));
  const kernels::TensorMonitor monitor{rig.NewMonitor().stats};
  const Tensor x = rig.Put(kF32, values);
  for (const bool accumulate : {false, true, true})
    rig.device().Run(kernels::FixedPointAdd{x, 0.25F, 0x1p17F, sums, accumulate, monitor});
  const Tensor out = rig.Output(kF32, 1, kSize);
  rig.device().Run(kernels::FixedPointRead{sums, 8, out});
  const Matrix actual = rig.Get(out);
  for (int64_t i = 0; i < kSize; ++i) {
    const double term =
        std::abs(values(0, i) / 4) <= 0x1p17 ? std::nearbyint(values(0, i) / 4 / kUnit) : 0;
    ASSERT_EQ(actual(0, i), static_cast<float>(3 * term * kUnit * 8)) << i;
  }
  EXPECT_EQ(rig.Read(monitor).peak, INFINITY);
}

void CheckDigest(Rig& rig) {
  const auto digest = [&](const std::vector<uint64_t>& words) {
    const kernels::Digest args{rig.Row(DType::kI64, words), 7,
                               rig.Row(DType::kI64, std::vector<uint64_t>{99})};
    rig.device().Run(args);
    uint64_t sum = 0;
    EXPECT_TRUE(rig.device().Download(args.sum, std::as_writable_bytes(std::span(&sum, 1))).ok());
    uint64_t expected = 99;
    for (int64_t i = 0; i < std::ssize(words); ++i) expected += args.Term(i, words[i]);
    EXPECT_EQ(sum, expected);
    return sum;
  };
  for (const int64_t size : {2, 33, 32769}) {
    std::vector<uint64_t> words = rig.Draw<uint64_t>(size, UINT64_MAX);
    const uint64_t whole = digest(words);
    std::swap(words.front(), words.back());
    const uint64_t swapped = digest(words);
    words.back() ^= 1;
    EXPECT_NE(swapped, whole);
    EXPECT_NE(digest(words), swapped);
  }
}

void CheckStochasticRounding(Rig& rig) {
  // Each is a quarter of the way from one FP16 value to the next: normal, at a power of two, where
  // the spacing below is half that above, and subnormal.
  for (const auto& [start, spacing] :
       {std::pair(1.5, 0x1p-10), {2, -0x1p-10}, {-0x1p-20, 0x1p-24}}) {
    const auto filled = [&](double value) {
      return rig.Put(DType::kF16, {1, kFlatSize, [=](int64_t, int64_t) { return value; }});
    };
    const kernels::OptimizerUpdate args{.rule = kernels::UpdateRule::kSgd,
                                        .chunks = ChunkTable(rig),
                                        .gradient = filled(-1),
                                        .learning_rate = static_cast<float>(spacing / 4),
                                        .master = filled(start),
                                        .rounding_key = 7,
                                        .peaks = rig.Output(kF32, std::ssize(kChunks), 1)};
    RunAndCheckChecksums(rig, args);
    const Matrix master = rig.Get(args.master);
    const kernels::Chunk& chunk = kChunks[1];
    for (int32_t i = 0; i < chunk.size; ++i) {
      const double draw = ColumnBits(ChildKey(7, chunk.begin), i) * 0x1p-32;
      const bool moves = spacing > 0 ? draw >= 0.75 : draw < 0.25;
      ASSERT_EQ(master(0, chunk.begin + i), start + (moves ? spacing : 0)) << i;
    }
  }
}

void CheckWeightsStayFinite(Rig& rig) {
  for (const DType dtype : {kF32, DType::kF16}) {
    const auto weights = [&](double value) {
      return rig.Put(dtype,
                     {1, kFlatSize, [=](int64_t, int64_t i) { return i == 130 ? value : 0; }});
    };
    const float rate = dtype == kF32 ? 1e38F : 20'000;
    const kernels::OptimizerUpdate args{.rule = kernels::UpdateRule::kSgd,
                                        .chunks = ChunkTable(rig),
                                        .gradient = weights(-4),
                                        .learning_rate = rate,
                                        .master = weights(8),
                                        .peaks = rig.Output(kF32, std::ssize(kChunks), 1)};
    rig.device().Run(args);
    EXPECT_EQ(rig.Get(args.master)(0, 130), 8);
    EXPECT_EQ(rig.Get(args.peaks).values,
              (std::vector<double>{0, dtype == kF32 ? INFINITY : 80'008, 0, 0}));
  }
}

}  // namespace halfstep::testing
