#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/kernels/checks.h"
#include "tests/kernels/oracle.h"

namespace halfstep::testing {
namespace {

std::vector<int32_t> Offsets(const std::vector<int32_t>& lengths) {
  std::vector<int32_t> offsets(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  return offsets;
}

kernels::AttentionBackward RandomArguments(Rig& rig, const AttentionShape& shape,
                                           const std::vector<int32_t>& key_lengths,
                                           const std::vector<uint64_t>& token_keys) {
  const std::vector<int32_t> queries = Offsets(shape.query_lengths);
  const std::vector<int32_t> keys = Offsets(key_lengths);
  const int64_t width = shape.heads * shape.head_size;
  const int64_t key_width = width / shape.group_size;
  return {.forward = {.query = rig.Normal(queries.back(), width),
                      .key = rig.Normal(keys.back(), key_width),
                      .value = rig.Normal(keys.back(), key_width),
                      .query_sequences = {rig.Row(DType::kI32, queries),
                                          std::ranges::max(shape.query_lengths)},
                      .key_sequences = {rig.Row(DType::kI32, keys), std::ranges::max(key_lengths)},
                      .heads = shape.heads,
                      .scale = 1.5F / std::sqrt(static_cast<float>(shape.head_size)),
                      .causal = shape.causal,
                      .dropout = {shape.dropout, 5, rig.Row(DType::kI64, token_keys)},
                      .out = rig.Output(queries.back(), width),
                      .log_sum_exp = rig.Output(kF32, queries.back(), shape.heads)},
          .out_gradient = rig.Normal(queries.back(), width),
          .query_gradient = rig.Output(queries.back(), width),
          .key_gradient = rig.Output(keys.back(), key_width),
          .value_gradient = rig.Output(keys.back(), key_width),
          .monitor = rig.NewMonitor(),
          .incoming_monitor = rig.NewPeakMonitor()};
}

// Most steps measure only the peak, for which a kernel may have a path of its own.
void ExpectTheSameWithoutCounts(Rig& rig, const kernels::AttentionBackward& counted) {
  kernels::AttentionBackward args = counted;
  args.monitor = rig.NewPeakMonitor();
  for (Tensor* out : {&args.query_gradient, &args.key_gradient, &args.value_gradient})
    *out = rig.Output(out->rows, out->columns);
  rig.device().Run(args);
  EXPECT_EQ(rig.Get(args.query_gradient).values, rig.Get(counted.query_gradient).values);
  EXPECT_EQ(rig.Get(args.key_gradient).values, rig.Get(counted.key_gradient).values);
  EXPECT_EQ(rig.Get(args.value_gradient).values, rig.Get(counted.value_gradient).values);
  EXPECT_EQ(rig.Read(args.monitor).peak, rig.Read(counted.monitor).peak);
}

}  // namespace

void CheckAttention(Rig& rig, const AttentionShape& shape) {
  const std::vector<int32_t>& key_lengths =
      shape.key_lengths.empty() ? shape.query_lengths : shape.key_lengths;
  const std::vector<int32_t> queries = Offsets(shape.query_lengths);
  const std::vector<int32_t> keys = Offsets(key_lengths);
  const int64_t width = shape.heads * shape.head_size;
  const std::vector<uint64_t> token_keys = rig.Draw<uint64_t>(queries.back(), UINT64_MAX);
  const kernels::AttentionBackward args = RandomArguments(rig, shape, key_lengths, token_keys);
  const kernels::Attention& forward = args.forward;
  rig.device().Run(forward);
  rig.device().Run(args);

  // Probabilities, the output and the scores' gradients are each rounded on the way.
  const double noise = 2e-5 + 12 * RoundingError(rig.dtype());
  Matrix monitored;
  for (size_t sequence = 0; sequence < key_lengths.size(); ++sequence) {
    Matrix key_gradient;
    Matrix value_gradient;
    for (int64_t head = 0; head < shape.heads; ++head) {
      const Range rows{queries[sequence], queries[sequence + 1]};
      const Range columns = Share(width, shape.heads, head);
      const auto by_query = [&](const Tensor& tensor) {
        return tensor.Rows(rows).Columns(columns);
      };
      const auto by_key = [&](const Tensor& tensor) {
        return tensor.Rows({keys[sequence], keys[sequence + 1]})
            .Columns(Share(width, shape.heads, head / shape.group_size));
      };
      const Matrix kept(rows.size(), key_lengths[sequence], [&](int64_t q, int64_t k) {
        return oracle::DropoutFactor(forward.dropout, token_keys[rows.begin + q], head, k);
      });
      const oracle::Attended expected =
          oracle::Attend(rig.Get(by_query(forward.query)), rig.Get(by_key(forward.key)),
                         rig.Get(by_key(forward.value)), rig.Get(by_query(args.out_gradient)), kept,
                         forward.scale, shape.causal);
      rig.Expect(by_query(forward.out), expected.out, noise);
      rig.Expect(forward.log_sum_exp.Rows(rows).Columns({head, head + 1}), expected.log_sum_exp);
      const auto monitor = [&](const Matrix& gradient) {
        std::ranges::copy(gradient.values, std::back_inserter(monitored.values));
      };
      monitor(expected.query_gradient);
      monitor(expected.score_gradient);
      if (shape.causal || key_lengths[sequence] == 1)
        rig.Expect(by_query(args.query_gradient).Rows({0, 1}), Matrix(1, shape.head_size), 0);
      // With one key, the gradients of queries and keys are zero but for rounding, which no
      // relative measure can judge.
      const bool has_choice = key_lengths[sequence] > 1;
      if (has_choice) rig.Expect(by_query(args.query_gradient), expected.query_gradient, noise);

      if (head % shape.group_size == 0) key_gradient = value_gradient = {};
      key_gradient = oracle::Sum(expected.key_gradient, key_gradient);
      value_gradient = oracle::Sum(expected.value_gradient, value_gradient);
      if ((head + 1) % shape.group_size != 0) continue;
      monitor(key_gradient);
      monitor(value_gradient);
      rig.Expect(by_key(args.value_gradient), value_gradient, noise);
      if (has_choice) rig.Expect(by_key(args.key_gradient), key_gradient, noise);
    }
  }
  rig.ExpectPeak(args.monitor, monitored, noise);
  rig.ExpectPeak(args.incoming_monitor, rig.Get(args.out_gradient), 0);
  ExpectTheSameWithoutCounts(rig, args);
}

}  // namespace halfstep::testing
