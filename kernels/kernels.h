// The kernels that every back end provides. Each is a struct of named arguments for Device::Run.
//
// Unless a comment says otherwise: a tensor may be FP32, FP16 or BF16; arithmetic is in FP32 with
// one rounding on the way out; outputs are overwritten; and an output may be the same view as an
// input of its shape. Sums have a fixed order, so equal inputs give equal bits.
#pragma once

#include <cstdint>

#include "common/random.h"
#include "kernels/tensor.h"

namespace halfstep::kernels {

// What a TensorMonitor has seen since its stats were zeroed.
struct TensorStats {
  float peak = 0;  // The largest magnitude. A NaN counts as larger than infinity.
  int32_t padding = 0;
  int64_t nonzero = 0;
  int64_t flushed = 0;  // Not zero, but stored as zero in FP16.
};
// A table of TensorStats is an I64 tensor of this many columns, with one row for each.
inline constexpr int64_t kTensorStatsColumns = sizeof(TensorStats) / sizeof(int64_t);

// Watches the values that a kernel stores, before they are rounded. Several kernels may share one.
// A maximum and integer sums do not depend on order, so the stats are repeatable too.
struct TensorMonitor {
  TensorStats* stats = nullptr;  // In device memory; optional.
  bool counts = false;           // Whether to keep `nonzero` and `flushed` too.

  constexpr explicit operator bool() const { return stats != nullptr; }
};

// Feeds the values of `in` to `monitor`, and writes no tensor.
struct Measure {
  Tensor in;
  TensorMonitor monitor;
};

// out = op(a) op(b) + bias + addend. `a` and `b` have one type. `out` has that type or FP32, and
// overlaps neither. Where Backend::Traits::rounds_products_early, the sum may be rounded once
// before the bias is added, and once after.
struct Matmul {
  Tensor a;  // [m, k], or [k, m] if transposed.
  Tensor b;  // [k, n], or [n, k] if transposed.
  bool transpose_a = false;
  bool transpose_b = false;
  Tensor bias;    // [1, n], of out's type; optional.
  Tensor addend;  // [m, n], of out's type; optional. Pass `out` to accumulate.
  Tensor out;     // [m, n]
  // Where Backend::Traits::rounds_products_early, a monitor without counts gets the peak after
  // rounding. One with counts costs a second product, in FP32. Neither changes `out`.
  TensorMonitor monitor;
  // What Backend::Pack made of `b` and `transpose_b`; optional. It changes no bit of `out`.
  const std::byte* packed_b = nullptr;
};

// Sums the rows of `in` into `out`: added to it if `accumulate`, otherwise overwriting it.
struct ColumnSum {
  Tensor in;   // [rows, n]
  Tensor out;  // [1, n], FP32.
  bool accumulate = false;
};

// out[i] = table[indices[i]] + addend[i]
struct Gather {
  Tensor table;    // [entries, n]
  Tensor indices;  // [1, rows], I32.
  Tensor addend;   // [rows, n]; optional.
  Tensor out;      // [rows, n]
};

// table[indices[i]] += in[i], for i in rising order.
struct ScatterAdd {
  Tensor in;       // [rows, n]
  Tensor indices;  // [1, rows], I32.
  Tensor table;    // [entries, n], FP32.
};

// Layer normalisation of each row.
struct Norm {
  Tensor in;      // [rows, n]
  Tensor weight;  // [1, n]
  Tensor bias;    // [1, n]; optional.
  float epsilon = 0;
  bool centers = true;  // Otherwise the mean is taken to be 0, which makes it RMS normalisation.
  Tensor out;           // [rows, n]
  Tensor statistics;    // [rows, 2], FP32: the mean, and one over the deviation.
};

// The derivative of Norm. `in`, `weight`, `centers` and `statistics` are those of the forward pass.
struct NormBackward {
  Tensor in;
  Tensor weight;
  bool centers = true;
  Tensor statistics;
  Tensor out_gradient;
  Tensor addend;  // Added to in_gradient; optional.
  Tensor in_gradient;
  Tensor weight_gradient;   // [1, n], FP32; optional.
  Tensor bias_gradient;     // [1, n], FP32; optional.
  bool accumulate = false;  // Into weight_gradient and bias_gradient.
  TensorMonitor monitor;    // On in_gradient.
  // The rest is optional work that would otherwise read a tensor again.
  TensorMonitor incoming_monitor;  // On out_gradient; keeps no counts.
  Tensor addend_sums;              // [1, n], FP32: as ColumnSum of `addend`.
  bool accumulate_addend_sums = false;
};

// The activation functions: GELU by its tanh approximation or exactly, ReLU and SiLU.
enum class Nonlinearity : uint8_t { kGeluTanh, kGeluErf, kRelu, kSilu };

// out = function(in) factor
struct Activation {
  Nonlinearity function = Nonlinearity::kGeluTanh;
  Tensor in;
  Tensor factor;  // Optional.
  Tensor out;
};

// The derivative of Activation, with respect to `in` and to any `factor`.
struct ActivationBackward {
  Nonlinearity function = Nonlinearity::kGeluTanh;
  Tensor in;
  Tensor factor;  // Optional.
  Tensor out_gradient;
  Tensor addend;  // Added to in_gradient; optional.
  Tensor in_gradient;
  TensorMonitor monitor;
  Tensor factor_gradient;  // If there is a factor.
  TensorMonitor factor_monitor;
  // The rest is optional work that would otherwise read a tensor again.
  TensorMonitor incoming_monitor;  // On out_gradient; keeps no counts.
  // [CeilDiv(rows, kRowsPerSum), n], FP32. Each row gets the sum of so many rows of in_gradient, as
  // they were stored. Not with a factor.
  Tensor partial_sums;

  static constexpr int64_t kRowsPerSum = 64;
};

// Applies rotary position embedding, and lays heads out side by side, as attention reads them. In a
// head, element i and element i + pairs() rotate together; those past the pairs are copied.
// `packed` and `spread` are the same view, or do not overlap.
struct Rotary {
  Tensor packed;  // Head h is at column h * stride. Nothing between the heads is touched.
  Tensor spread;  // [rows, heads * head_size]
  int64_t head_size = 1;
  int64_t stride = 1;
  Tensor angles;          // [positions, 2 * pairs], FP32: the cosines, then the sines; optional.
  Tensor positions;       // [1, rows], I32, if there are angles.
  bool backward = false;  // The derivative, which turns the other way from `spread` to `packed`.
  TensorMonitor monitor;

  constexpr int64_t heads() const { return spread.columns / head_size; }
  constexpr int64_t pairs() const { return angles.columns / 2; }
  // These return `count` columns of `head`, from its column `first`, where it is read and written.
  constexpr Tensor Source(int64_t head, int64_t first, int64_t count) const {
    const int64_t begin = head * (backward ? head_size : stride) + first;
    return (backward ? spread : packed).Columns({begin, begin + count});
  }
  constexpr Tensor Target(int64_t head, int64_t first, int64_t count) const {
    const int64_t begin = head * (backward ? stride : head_size) + first;
    return (backward ? packed : spread).Columns({begin, begin + count});
  }
};

// A dropout mask, which is recomputed wherever it is needed, and is the same on every back end:
// an element stays if ColumnBits(RowKey(token's key, head), column) >= threshold().
struct Dropout {
  float probability = 0;
  uint64_t site = 0;  // Tells the places in a model apart.
  Tensor token_keys;  // [1, rows], I64. Not read if the probability is 0.

  constexpr bool active() const { return probability > 0; }
  constexpr uint32_t threshold() const { return static_cast<uint32_t>(probability * 0x1p32F); }
  constexpr float gain() const { return 1 / (1 - probability); }
  constexpr uint64_t RowKey(uint64_t token_key, int64_t head = 0) const {
    return ChildKey(token_key ^ site, head);
  }
};

// out = dropout(in) + addend. Without an addend it is its own derivative.
struct DropoutAdd {
  Tensor in;
  Dropout dropout;
  Tensor addend;  // Optional.
  Tensor out;
  TensorMonitor monitor;
};

// How the rows of a packed tensor divide into sequences, none of them empty.
struct Sequences {
  Tensor offsets;  // [1, count + 1], I32: each sequence's first row, then the number of rows.
  int64_t longest = 0;

  constexpr int64_t count() const { return offsets.columns - 1; }
};

// softmax(scale q k^T) v, for each sequence and head. With fewer heads of keys than of queries,
// each serves a run of group_size() query heads, which is grouped-query attention. All of q, k, v
// and out have one type, and probabilities are rounded to it before they meet v, as they are on
// tensor cores. No output overlaps an input.
struct Attention {
  Tensor query;  // [query rows, heads * head size]
  Tensor key;    // [key rows, key heads * head size]
  Tensor value;  // As `key`.
  Sequences query_sequences;
  Sequences key_sequences;
  int64_t heads = 1;  // Of the queries.
  float scale = 1;
  bool causal = false;  // Query i of a sequence sees keys 0 to i.
  Dropout dropout;      // On probabilities. Rows are queries; columns are keys' positions.
  Tensor out;           // As `query`.
  Tensor log_sum_exp;   // [query rows, heads], FP32.

  constexpr int64_t head_size() const { return query.columns / heads; }
  constexpr int64_t group_size() const { return query.columns / key.columns; }
};

// The derivative of Attention. A query that sees one key gets a gradient of exactly zero, since
// rounding noise there would count as underflow.
struct AttentionBackward {
  Attention forward;  // As it ran, with its results.
  Tensor out_gradient;
  Tensor query_gradient;
  Tensor key_gradient;
  Tensor value_gradient;
  // On those three. The scores' gradients, which are rounded too, add to its peak.
  TensorMonitor monitor;
  TensorMonitor incoming_monitor;  // On out_gradient; keeps no counts.
};

// The target of a row that CrossEntropy does not score, as PyTorch's ignore_index.
inline constexpr int32_t kIgnoredTarget = -100;

// Softmax cross-entropy of each row. A row whose target is kIgnoredTarget gives zeros.
struct CrossEntropy {
  Tensor logits;   // [rows, classes]
  Tensor targets;  // [1, rows], I32.
  Tensor results;  // [rows, 2], FP32: the loss, and 1 if the first largest logit is the target's.
  // The shape of `logits`, in any type; optional. Gets gradient_scale (softmax - one-hot).
  Tensor gradient;
  float gradient_scale = 1;
  TensorMonitor monitor;  // On the gradient.
  // The share of the one-hot that is spread over all classes, in the loss and in the gradient.
  float smoothing = 0;
};

// out = alpha x + beta y. Without y it scales, copies or converts.
struct Axpby {
  float alpha = 1;
  Tensor x;
  float beta = 1;
  Tensor y;  // Optional.
  Tensor out;
  TensorMonitor monitor;
};

// The value of one unit in a fixed-point sum. Integer sums do not depend on their order.
inline constexpr float kFixedPointUnit = 0x1p-44F;

// sums += scale x, rounded to the nearest unit. A value that is not within `limit` adds nothing,
// and shows in the monitor.
struct FixedPointAdd {
  Tensor x;  // [1, n], FP32.
  float scale = 1;
  float limit = 0;          // Below 2^63 units.
  Tensor sums;              // [1, n], I64.
  bool accumulate = false;  // Otherwise they start at zero.
  TensorMonitor monitor;    // On scale x; keeps no counts.
};

// out = scale times the value that the sums stand for.
struct FixedPointRead {
  Tensor sums;  // [1, n], I64.
  float scale = 1;
  Tensor out;  // [1, n], FP32.
};

// sum += Term(i, words[i]) over all i, modulo 2^64. A change to any one word changes the sum, and
// the order of the terms does not.
struct Digest {
  Tensor words;  // [1, n], I64: the bits of anything.
  uint64_t key = 0;
  Tensor sum;  // [1, 1], I64.

  constexpr uint64_t Term(int64_t index, uint64_t word) const {
    return Mix64(key + static_cast<uint64_t>(index) * 0x9e3779b97f4a7c15ULL + word);
  }
};

// The elements in one unit of Chunk::shift.
inline constexpr int64_t kChunkShift = 128;

// A run of a flat buffer that lies within one parameter.
struct Chunk {
  int64_t begin = 0;
  int32_t size = 0;
  float weight_decay = 0;
  float rate_factor = 1;  // Multiplies the learning rate.
  int32_t shift = 0;      // In units of kChunkShift, for a buffer that has only part of a model.

  // Returns where the chunk would begin in a buffer that has the whole model.
  constexpr int64_t place() const { return begin + shift * kChunkShift; }
};
// A table of chunks is an I64 tensor of this many columns, with one row for each.
inline constexpr int64_t kChunkColumns = sizeof(Chunk) / sizeof(int64_t);

// Statistics of scale * gradient. A chunk that holds an infinity or a NaN has a sum of squares
// that is not finite, and that value as its largest magnitude.
struct GradientStatistics {
  Tensor gradient;  // [1, n]
  Tensor chunks;
  float scale = 1;
  Tensor out;  // [chunks, 2], FP32: the sum of squares, and the largest magnitude.
};

// The optimizers that OptimizerUpdate implements.
enum class UpdateRule : uint8_t {
  kAdamW,  // Decay shrinks the weight.
  kAdam,   // Decay is added to the gradient.
  kSgd,    // Decay is added to the gradient; beta1 is the momentum.
};

// One pass that unscales and clips the gradient, updates moments and masters as torch.optim does,
// and writes the working copy. Every buffer is [1, n], and only its chunks are touched. A weight
// whose new value the master's type cannot hold keeps its old one, which `peaks` gives away.
struct OptimizerUpdate {
  UpdateRule rule = UpdateRule::kAdamW;
  Tensor chunks;
  Tensor gradient;           // Of the master's type.
  float gradient_scale = 1;  // The clip factor over the loss scale.
  float learning_rate = 0;
  double beta1 = 0;  // As floats, 1 - beta would lose most of its digits.
  double beta2 = 0;
  float epsilon = 0;
  int64_t step = 1;      // From 1, for Adam's bias correction.
  Tensor master;         // FP32, or FP16, which is rounded stochastically.
  Tensor first_moment;   // FP32; optional for SGD, which then has no momentum.
  Tensor second_moment;  // FP32; Adam and AdamW only.
  Tensor weights;        // The working copy; optional.
  // An FP16 master's element i of a chunk draws ColumnBits(ChildKey(rounding_key, chunk.place()),
  // i).
  uint64_t rounding_key = 0;
  Tensor
      peaks;  // [chunks, 1], FP32: the largest magnitude among the new values, as in TensorStats.
  // [1, 2], I64; optional. The low half of the first gets the sum of StateTerm over the state as it
  // was read added to it, modulo 2^32, and that of the second the sum over the state as written.
  Tensor checksums;
};

// One element's part in a checksum of an optimizer's state, from the bits of its master as FP32 and
// of its moments. A change to any one of them changes the term, and a state of zeros adds nothing.
constexpr uint32_t StateTerm(uint32_t place, uint32_t master, uint32_t first, uint32_t second) {
  const uint32_t bits = master ^ (first >> 11 | first << 21) ^ (second >> 22 | second << 10);
  return (bits ^ bits >> 15) * (2 * place + 1);
}

}  // namespace halfstep::kernels
