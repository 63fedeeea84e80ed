// With short sequences, tiled attention spends nearly as long around its products as in them. Here
// a vector of queries meets all of its keys at once, so there is no running softmax and no partial
// sum. The products read their right operands from the tensors and round into the outputs.
//
// As in a tile, a row of scores is a key, and each query has a lane of its own.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/short_attention.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come before the other headers.

#include <hwy/contrib/math/math-inl.h>

#include "kernels/cpu/meter-inl.h"
#include "kernels/cpu/short_attention-inl.h"
#include "kernels/cpu/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {
namespace {

// The most queries or keys. With twice as many, tiles are as fast.
constexpr int64_t kLongest = 128;
// The words from one key's scores to the next. The extra line spreads them over the cache's sets.
constexpr int64_t kScoreStride = kLongest + 16;
// Two vectors of sums for each of so many rows take half of the registers.
constexpr int kRows = std::max<int>(kLanes / 2, 2);

using PerLane = std::array<float, kLanes>;

// Loads the square of a head's `slice` at (first, feature). It repeats the last row past the end.
template <DType kType>
HWY_INLINE void LoadSquare(const Tensor& slice, int64_t first, int64_t feature,
                           Vector (&square)[kLanes]) {
  const int64_t row_bytes = slice.stride * SizeOf(kType);
  const std::byte* row = slice.data + first * row_bytes + feature * SizeOf(kType);
#pragma GCC unroll 16
  for (int64_t i = 0; i < kLanes; ++i) {
    square[i] = LoadAs(kType, row, 0);
    row = NextRow(row, i + 1 < slice.rows - first ? row_bytes : 0);
  }
}

// Converts the kLanes rows of `slice` from `first` on into FP32 squares, one after the other.
template <DType kType, bool kTransposes>
HWY_NOINLINE void PackSquares(const Tensor slice, int64_t first, float* to) {
  for (int64_t f = 0; f < slice.columns; f += kLanes) {
    Vector square[kLanes];
    LoadSquare<kType>(slice, first, f, square);
    if constexpr (kTransposes) Transpose(square);
#pragma GCC unroll 16
    for (int64_t i = 0; i < kLanes; ++i) Store(square[i], to + (f + i) * kLanes);
  }
}

// Has kRows rows fetched of the slices that the next head reads, and of the one that it writes.
template <DType kType, size_t kInputs>
struct Lookahead {
  HWY_INLINE void Fetch(int64_t first) const {
    for (const Tensor& input : inputs) Fetch<Use::kRead>(input, first);
    Fetch<Use::kWrite>(output, first);
  }

  template <Use kUse>
  static HWY_INLINE void Fetch(const Tensor& slice, int64_t first) {
    if (first >= slice.rows) return;
    const int64_t row_bytes = slice.stride * SizeOf(kType);
    for (int64_t offset = 0; offset < slice.columns * SizeOf(kType); offset += 64) {
      const std::byte* line = slice.data + first * row_bytes + offset;
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i, line = NextRow(line, row_bytes)) Prefetch<kUse>(line);
    }
  }

  std::array<Tensor, kInputs> inputs;
  Tensor output;
};

// For each lane of the queries from `q` on, how many keys it sees.
[[maybe_unused]] HWY_INLINE Vector KeysSeenAt(const Head& head, int64_t q) {
  const Vector all = Splat(static_cast<float>(head.KeysSeenBefore(kLongest)));
  return head.args.causal ? hn::Min(all, hn::Iota(kFloats, static_cast<float>(q + 1))) : all;
}

// Sets the scores of the keys from `first` on to minus infinity where they are not `seen`.
template <size_t kCount>
HWY_INLINE void MaskScores(Vector (&scores)[kCount], int64_t first, Vector seen) {
  const Vector left = hn::Sub(seen, Splat(static_cast<float>(first)));
  if (hn::GetLane(left) >= kCount) return;
#pragma GCC unroll 16
  for (size_t i = 0; i < kCount; ++i) {
    const Mask is_seen = hn::Gt(left, Splat(static_cast<float>(i)));
    scores[i] = hn::IfThenElse(is_seen, scores[i], Splat(-kInfinity));
  }
}

// What a sum runs over. Its results are for queries if that is keys, and the other way round.
enum class Over : uint8_t { kKeys, kQueries };

// Sums of the rows of a head's slice, for kRows results at a time.
template <DType kType, Over kOver, int64_t kKeyStride>
class RowSums {
 public:
  // `weights` are [key][query], from the first result's on.
  HWY_INLINE RowSums(const float* weights, const Tensor& slice, int64_t feature)
      : weights_(weights),
        row_bytes_(slice.stride * SizeOf(kType)),
        data_(slice.data + feature * SizeOf(kType)) {}

  HWY_INLINE void Add(Range rows) {
    const std::byte* row = data_ + rows.begin * row_bytes_;
    const float* column = weights_ + rows.begin * kStepStride;
#pragma GCC unroll 2
    for (int64_t i = rows.size(); i > 0; --i, row += row_bytes_, column += kStepStride)
      tile.AddOuterProduct(column, kResultStride,
                           {LoadAs(kType, row, 0), LoadAs(kType, row, kLanes)});
  }

  // Adds the kRows rows that have the results' own positions, without what a causal mask hides.
  HWY_INLINE void AddDiagonal(int64_t first) {
    const std::byte* row = data_ + first * row_bytes_;
    const float* column = weights_ + first * kStepStride;
#pragma GCC unroll 8
    for (int i = 0; i < kRows;
         ++i, row = NextRow(row, row_bytes_), column = NextRow(column, kStepStride)) {
      tile.AddOuterProduct(column, kResultStride,
                           {LoadAs(kType, row, 0), LoadAs(kType, row, kLanes)},
                           kOver == Over::kKeys ? Range{i, kRows} : Range{0, i + 1});
    }
  }

  TileSums<kRows, 2> tile;

 private:
  static constexpr int64_t kStepStride = kOver == Over::kKeys ? kKeyStride : 1;
  static constexpr int64_t kResultStride = kOver == Over::kKeys ? 1 : kKeyStride;

  const float* const weights_;
  const int64_t row_bytes_;
  const std::byte* const data_;
};

// Computes up to kRows rows of `out` from `first` on, as weighted sums of the rows of `slice`. Each
// is multiplied by one of `factors`.
template <DType kType, Over kOver, int64_t kKeyStride = kScoreStride>
HWY_INLINE void SumRows(const Head& head, const float* weights, const Tensor& slice,
                        const float* factors, const Destination& out, int64_t first) {
  const Range rows{first, std::min(out.to.rows, first + kRows)};
  const bool is_plain =
      rows.size() == kRows && out.to.dtype == kType && !out.addend && !out.monitor.counts;
  const Range steps = kOver == Over::kKeys ? Range{0, head.KeysSeenBefore(first + kRows)}
                                           : Range{head.args.causal ? first : 0, slice.rows};
  const bool has_diagonal = head.args.causal && first + kRows <= steps.end;
  for (int64_t f = 0; f < slice.columns; f += 2 * kLanes) {
    RowSums<kType, kOver, kKeyStride> adder(weights, slice, f);
    const int64_t skipped = has_diagonal ? kRows : 0;
    if constexpr (kOver == Over::kKeys) adder.Add({steps.begin, steps.end - skipped});
    if (has_diagonal) adder.AddDiagonal(first);
    if constexpr (kOver == Over::kQueries) adder.Add({steps.begin + skipped, steps.end});
    auto& sums = adder.tile;
    if (HWY_UNLIKELY(!is_plain)) {
      alignas(Vector) float tile[2 * kLanes * kRows];
      sums.template Store<DType::kF32>(tile, 2 * kLanes);
      Narrow(tile, 2 * kLanes, factors, 1, out.Part(rows, {f, f + 2 * kLanes}));
      continue;
    }
#pragma GCC unroll 16
    for (int i = 0; i < 2 * kRows; ++i) {
      Vector& vector = sums.at[i / 2][i % 2];
      vector = hn::Mul(vector, Splat(factors[i / 2]));
    }
    sums.template Store<kType>(out.to.data + (first * out.to.stride + f) * SizeOf(kType),
                               out.to.stride);
    if (out.monitor) sums.NotePeak(out.monitor);
  }
}

template <DType kType>
class Forward {
 public:
  Forward(const Head& head, Scratch& scratch)
      : head_(head),
        dropout_(head),
        keys_(scratch.Floats(RoundUp(head.key_rows.size(), kLanes) * head.size)),
        queries_(scratch.Floats(kLanes * head.size)),
        weights_(scratch.Floats(RoundUp(head.key_rows.size(), kLanes) * kLanes)) {}

  HWY_NOINLINE void Run() {
    const kernels::Attention& args = head_.args;
    const Head next = head_.Next();
    const Lookahead<kType, 3> ahead{
        {next.OfQueries(args.query), next.OfKeys(args.key), next.OfKeys(args.value)},
        next.OfQueries(args.out)};
    const Tensor query = head_.OfQueries(args.query);
    const Tensor key = head_.OfKeys(args.key);
    const Tensor value = head_.OfKeys(args.value);
    const Destination out{head_.OfQueries(args.out)};
    for (int64_t q = 0, packed = 0; q < query.rows; q += kLanes) {
      PackSquares<kType, true>(query, q, queries_);
      for (; packed < head_.KeysSeenBefore(q + kLanes); packed += kLanes)
        PackSquares<kType, false>(key, packed, keys_ + packed * head_.size);
      const Vector maximum = hn::Mul(Splat(args.scale), Score(q));
      const Vector total = Weigh(q, maximum);
      PerLane inverses;
      Store(hn::Div(Splat(1), total), inverses.data());
      PerLane log_sum_exp;
      Store(hn::Add(maximum, hn::Log(kFloats, total)), log_sum_exp.data());
      for (int64_t first = q; first < std::min(query.rows, q + kLanes); first += kRows) {
        ahead.Fetch(first);
        SumRows<kType, Over::kKeys, kLanes>(head_, weights_ + first - q, value,
                                            &inverses[first - q], out, first);
      }
      head_.StoreLogSumExp(log_sum_exp.data(), head_.QueryRowsFrom(q, kLanes));
    }
  }

 private:
  // Computes the unscaled scores of the vector of queries at `q`, and returns their maxima.
  HWY_INLINE Vector Score(int64_t q) const {
    const Vector seen = KeysSeenAt(head_, q);
    const int64_t size = head_.size;
    Vector largest = Splat(-kInfinity);
    for (int64_t key = 0, end = head_.KeysSeenBefore(q + kLanes); key < end; key += kLanes) {
      TileSums<kLanes, 1> sums;
      for (int64_t f = 0; f < size * kLanes; f += kLanes * kLanes) {
#pragma GCC unroll 4
        for (int64_t i = 0; i < kLanes; ++i)
          sums.AddOuterProduct(keys_ + key * size + f + i, kLanes,
                               {Load(queries_ + f + i * kLanes)});
      }
      Vector scores[kLanes];
      for (int64_t i = 0; i < kLanes; ++i) scores[i] = sums.at[i][0];
      MaskScores(scores, key, seen);
      float* const to = weights_ + key * kLanes;
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i) {
        Store(scores[i], to + i * kLanes);
        largest = hn::Max(largest, scores[i]);
      }
    }
    return largest;
  }

  // Turns those scores into weights, and returns each query's total.
  HWY_INLINE Vector Weigh(int64_t q, Vector maximum) {
    dropout_.Select(head_.QueryRowsFrom(q, kLanes));
    const QueryDropout dropout = dropout_.At(0, 0);
    const Vector scale = Splat(head_.args.scale);
    Vector total = Splat(0);
    float* weights = weights_;
    for (int64_t key = 0, end = head_.KeysSeenBefore(q + kLanes); key < end;
         key += kRows, weights += kRows * kLanes) {
      Vector terms[kRows];
      for (int i = 0; i < kRows; ++i) terms[i] = Load(weights + i * kLanes);
      ExponentiateScores(terms, scale, maximum);
      for (int i = 0; i < kRows; i += 2) total = hn::Add(total, hn::Add(terms[i], terms[i + 1]));
      dropout.Apply(key, terms);
      for (int i = 0; i < kRows; ++i) Store(RoundTo(kType, terms[i]), weights + i * kLanes);
    }
    return total;
  }

  const Head& head_;
  HeadDropout<kLanes> dropout_;
  float* const keys_;     // Of PackSquares.
  float* const queries_;  // [feature][lane]
  float* const weights_;  // [key][lane]
};

template <DType kType>
class Backward {
 public:
  Backward(const kernels::AttentionBackward& args, const Head& head, Scratch& scratch)
      : args_(args),
        head_(head),
        dropout_(head),
        query_(head.OfQueries(head.args.query)),
        incoming_(head.OfQueries(args.out_gradient)),
        padded_keys_(RoundUp(head.key_rows.size(), kLanes)),
        keys_(scratch.Floats(padded_keys_ * head.size)),
        values_(scratch.Floats(padded_keys_ * head.size)),
        queries_(scratch.Floats(kLanes * head.size)),
        incomings_(scratch.Floats(kLanes * head.size)),
        weights_(scratch.Floats(padded_keys_ * kScoreStride)),
        slopes_(scratch.Floats(padded_keys_ * kScoreStride)) {}

  HWY_NOINLINE void Run(const GroupSums& group) {
    const Head next = head_.Next();
    SumOverKeys(next);
    group.InTurn(head_, [&](const Destination& keys, const Destination& values) HWY_ATTR {
      SumOverQueries(slopes_, query_, head_.args.scale, keys,
                     {{next.OfKeys(head_.args.key)}, next.OfKeys(args_.key_gradient)});
      SumOverQueries(weights_, incoming_, 1, values,
                     {{next.OfKeys(head_.args.value)}, next.OfKeys(args_.value_gradient)});
    });
  }

 private:
  // Computes all weights and slopes, and from them the queries' gradients.
  HWY_INLINE void SumOverKeys(const Head& next) {
    const kernels::Attention& forward = head_.args;
    const Lookahead<kType, 3> ahead{{next.OfQueries(forward.query), next.OfQueries(forward.out),
                                     next.OfQueries(args_.out_gradient)},
                                    next.OfQueries(args_.query_gradient)};
    const Tensor key = head_.OfKeys(forward.key);
    const Tensor value = head_.OfKeys(forward.value);
    const Tensor out = head_.OfQueries(forward.out);
    const Destination gradient{.to = head_.OfQueries(args_.query_gradient),
                               .monitor = args_.monitor};
    for (int64_t q = 0, packed = 0; q < query_.rows; q += kLanes) {
      const Range rows = head_.QueryRowsFrom(q, kLanes);
      const Vector log_sum_exp = head_.LogSumExpAt(q);
      dropout_.Select(rows);
      PackSquares<kType, true>(query_, q, queries_);
      PackSquares<kType, true>(incoming_, q, incomings_);
      for (; packed < head_.KeysSeenBefore(q + kLanes); packed += kLanes) {
        PackSquares<kType, false>(key, packed, keys_ + packed * head_.size);
        PackSquares<kType, false>(value, packed, values_ + packed * head_.size);
      }
      DifferentiateSoftmax(q, log_sum_exp, ExpectedSlopes<WholeRow<kType>>(out, incoming_, q));
      for (int64_t first = q; first < q + rows.size(); first += kRows) {
        ahead.Fetch(first);
        std::array<float, kRows> factors;
        head_.QueryGradientFactors(first, factors);
        SumRows<kType, Over::kKeys>(head_, slopes_ + first, key, factors.data(), gradient, first);
      }
    }
  }

  // Computes the weights of the vector of queries at `q`, and the gradients of their scores.
  HWY_NOINLINE void DifferentiateSoftmax(int64_t q, Vector log_sum_exp, Vector expected) const {
    Meter meter({.stats = args_.monitor.stats});
    const Vector seen = KeysSeenAt(head_, q);
    const QueryDropout dropout = dropout_.At(0, 0);
    const int64_t size = head_.size;
    for (int64_t key = 0, end = head_.KeysSeenBefore(q + kLanes); key < end; key += kRows) {
      TileSums<kRows, 1> scores;
      TileSums<kRows, 1> slopes;
      const int64_t start = (key & -kLanes) * size + (key & (kLanes - 1)) * kLanes;
      for (int64_t f = 0; f < size * kLanes; f += kLanes * kLanes) {
#pragma GCC unroll 4
        for (int64_t i = 0; i < kLanes; ++i) {
          scores.AddOuterProduct(keys_ + start + f + i, kLanes, {Load(queries_ + f + i * kLanes)});
          slopes.AddOuterProduct(values_ + start + f + i, kLanes,
                                 {Load(incomings_ + f + i * kLanes)});
        }
      }
      Vector weights[kRows];
      Vector incoming[kRows];
      for (int i = 0; i < kRows; ++i) weights[i] = scores.at[i][0];
      for (int i = 0; i < kRows; ++i) incoming[i] = slopes.at[i][0];
      dropout.Apply(key, incoming);
      float* const slope_column = slopes_ + key * kScoreStride + q;
      float* const weight_column = weights_ + key * kScoreStride + q;
      MaskScores(weights, key, seen);
      ExponentiateScores(weights, Splat(head_.args.scale), log_sum_exp);
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        const Vector slope = hn::Mul(weights[i], hn::Sub(incoming[i], expected));
        meter.NotePeak(slope);
        Store(RoundTo(kType, slope), slope_column + i * kScoreStride);
      }
      dropout.Apply(key, weights);
      for (int i = 0; i < kRows; ++i)
        Store(RoundTo(kType, weights[i]), weight_column + i * kScoreStride);
    }
  }

  // out[key] = factor * the sum over queries of weights[key][query] by_query[query]
  HWY_NOINLINE void SumOverQueries(const float* weights, const Tensor by_query, float factor,
                                   const Destination out, const Lookahead<kType, 1>& ahead) const {
    std::array<float, kRows> factors;
    factors.fill(factor);
    for (int64_t first = 0; first < out.to.rows; first += kRows) {
      ahead.Fetch(first);
      SumRows<kType, Over::kQueries>(head_, weights + first * kScoreStride, by_query,
                                     factors.data(), out, first);
    }
  }

  const kernels::AttentionBackward& args_;
  const Head& head_;
  HeadDropout<kLanes> dropout_;
  const Tensor query_;
  const Tensor incoming_;  // The output's gradient.
  const int64_t padded_keys_;
  float* const keys_;       // Of PackSquares.
  float* const values_;     // Of PackSquares.
  float* const queries_;    // [feature][lane]
  float* const incomings_;  // [feature][lane]
  float* const weights_;    // [key][query]
  float* const slopes_;     // [key][query]: the scores' gradients.
};

// Calls body<kType>() if `head` is one for this file, and returns whether it is. Portable code is
// not worth compiling three more times.
template <typename Body>
bool IfShort(const Head& head, const Body& body) {
  if constexpr (kLanes >= 8) {
    const DType dtype = head.args.query.dtype;
    if (std::max(head.query_rows.size(), head.key_rows.size()) > kLongest ||
        head.size % (2 * kLanes) != 0 || MethodFor(dtype).unit != Unit::kFma)
      return false;
    WithType(dtype, body);
  }
  return kLanes >= 8;
}

}  // namespace

bool TryShortForward(const Head& head, Scratch& scratch) {
  return IfShort(head, [&]<DType kType>() HWY_ATTR { Forward<kType>(head, scratch).Run(); });
}

bool TryShortBackward(const kernels::AttentionBackward& args, const Head& head,
                      const GroupSums& group, Scratch& scratch) {
  return IfShort(head,
                 [&]<DType kType>() HWY_ATTR { Backward<kType>(args, head, scratch).Run(group); });
}

}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
