// Each runs one kernel, or a forward and backward pair, on one shape, and compares with the oracle.
#pragma once

#include <vector>

#include "tests/kernels/rig.h"

namespace halfstep::testing {

inline constexpr DType kF32 = DType::kF32;

struct AttentionShape {
  std::vector<int32_t> query_lengths;
  int64_t heads = 1;
  int64_t head_size = 1;
  bool causal = false;
  float dropout = 0;
  std::vector<int32_t> key_lengths;  // If they are not the queries'.
  int64_t group_size = 1;            // Query heads for each head of keys.
};

struct RotaryShape {
  int64_t heads = 1;
  int64_t head_size = 1;
  int64_t pairs = 0;
  int64_t stride = 1;
  bool in_place = false;
};

void CheckMatmul(Rig& rig, int64_t m, int64_t n, int64_t k);
void CheckColumnSum(Rig& rig, int64_t rows, int64_t columns);
void CheckEmbedding(Rig& rig, int64_t rows, int64_t columns);
void CheckNorm(Rig& rig, int64_t rows, int64_t columns, bool centers);
void CheckActivations(Rig& rig, int64_t rows, int64_t columns);
void CheckGatedActivation(Rig& rig, int64_t rows, int64_t columns);
void CheckRotary(Rig& rig, const RotaryShape& shape);
void CheckDropoutAdd(Rig& rig, int64_t rows, int64_t columns);
void CheckCrossEntropy(Rig& rig, int64_t rows, int64_t columns, float smoothing);
void CheckAxpby(Rig& rig, int64_t rows, int64_t columns);
void CheckAttention(Rig& rig, const AttentionShape& shape);
void CheckGradientStatistics(Rig& rig);
void CheckOptimizers(Rig& rig);
void CheckFixedPoint(Rig& rig);
void CheckDigest(Rig& rig);
void CheckStochasticRounding(Rig& rig);
void CheckWeightsStayFinite(Rig& rig);
// Overflow, underflow and NaN must come out as IEEE 754 has them, or no fault would be seen.
void CheckRangeLimits(Rig& rig);
void CheckHugeScores(Rig& rig, int32_t length);
void CheckMonitors(Rig& rig);

}  // namespace halfstep::testing
