// Attention, one tile of scores at a time with a running softmax, so that no score matrix is held.
//
// Tiles are transposed: a row is a key, and each query has a lane of its own. A query's maximum and
// sum then need no work across lanes, and a tile is already laid out as the next product's operand.
// A task is one head of one sequence.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come before the other headers.

#include <cmath>

#include "kernels/cpu/entry_points.h"
#include "kernels/cpu/math-inl.h"
#include "kernels/cpu/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kQueryTile = kTileColumns;
constexpr int64_t kKeyTile = 64;
constexpr int kStripRows = 4;
// Padding that makes whole strips and whole vectors.
constexpr int64_t kPadding = std::max<int64_t>(kStripRows, kLanes);

// The product for `rows` rows and `columns` columns, rounded up to whole strips and vectors.
HWY_NOINLINE void Multiply(int64_t rows, int64_t columns, const TileProduct& product) {
  for (int64_t r = 0; r < rows; r += kStripRows) {
    TileProduct tile = product;
    tile.a += r * product.a_row_stride;
    for (int64_t c = 0; c < columns;) {
      tile.b = product.b + c;
      tile.c = product.c + r * product.c_stride + c;
      if (columns - c >= kTileColumns) {
        MultiplyTile<kStripRows, kTileVectors>(tile);
        c += kTileColumns;
      } else if (columns - c >= 2 * kLanes) {
        MultiplyTile<kStripRows, 2>(tile);
        c += 2 * kLanes;
      } else {
        MultiplyTile<kStripRows, 1>(tile);
        c += kLanes;
      }
    }
  }
}

float* Zeros(Scratch& scratch, int64_t count) {
  float* data = scratch.Floats(count);
  std::fill_n(data, count, 0.0F);
  return data;
}

// One vector of queries against a tile of keys. It is a copy, so that a loop may keep it in
// registers across its stores.
struct QueryLanes {
  HWY_INLINE int64_t OffsetOf(int64_t key) const { return (key - first_key) * kQueryTile; }

  // Scaled, and minus infinity where masked.
  HWY_INLINE Vector Score(int64_t key) const {
    const Vector score = hn::Mul(Load(scores + OffsetOf(key)), scale);
    if (HWY_LIKELY(key <= last_seen_by_all)) return score;
    return hn::IfThenElse(FirstLanes(key - last_seen_by_all), Splat(-kInfinity), score);
  }

  HWY_INLINE Vector AfterDropout(int64_t key, Vector vector) const {
    if (!drops) return vector;
    return hn::Mul(vector,
                   DropoutFactors(low_words, high_words, hn::Set(kWords, key), threshold, gain));
  }

  float* scores;
  int64_t first_key;
  int64_t last_seen_by_all;
  bool drops;
  uint32_t threshold;
  float gain;
  Vector scale;
  Words low_words;
  Words high_words;
};

// What forward and backward share: one head's keys and values, and a tile of its queries.
class Head {
 public:
  Head(const kernels::Attention& attention, int64_t task, Scratch& scratch)
      : args(attention),
        index(task % args.heads),
        size(args.head_size()),
        stride(RoundUp(size, kPadding)),
        query_rows(RowsOf(args.query_sequences, task / args.heads)),
        key_rows(RowsOf(args.key_sequences, task / args.heads)),
        padded_keys(RoundUp(key_rows.size(), kStripRows)),
        keys(Widened(Slice(args.key, key_rows), padded_keys, scratch.Floats(padded_keys * stride))),
        values(Widened(Slice(args.value, key_rows), padded_keys,
                       scratch.Floats(padded_keys * stride))),
        scores(scratch.Floats(kKeyTile * kQueryTile)),
        queries_(scratch.Floats(stride * kQueryTile)) {}

  Tensor Slice(const Tensor& tensor, Range rows) const {
    return tensor.Rows(rows).Columns({index * size, (index + 1) * size});
  }

  float* Widened(const Tensor& tensor, int64_t rows, float* to) const {
    if constexpr (kPadding > kLanes) std::fill_n(to, rows * stride, 0.0F);
    Widen(tensor, rows, to, stride);
    return to;
  }

  // Moves to the tile of queries that starts at position `first`, and returns its rows.
  Range SelectQueries(int64_t first) {
    first_query_ = first;
    const Range rows{query_rows.begin + first,
                     std::min(query_rows.end, query_rows.begin + first + kQueryTile)};
    WidenTransposed(Slice(args.query, rows), queries_);
    visible_keys_ = args.causal ? std::min(key_rows.size(), first + rows.size()) : key_rows.size();
    for (int64_t q = 0; args.dropout.active() && q < rows.size(); ++q) {
      const uint64_t token_key = args.dropout.token_keys.RowAs<uint64_t>()[rows.begin + q];
      const uint64_t key = args.dropout.RowKey(token_key, index);
      low_words_[q] = static_cast<uint32_t>(key);
      high_words_[q] = static_cast<uint32_t>(key >> 32);
    }
    return rows;
  }

  int64_t visible_keys() const { return visible_keys_; }
  Range KeysAt(int64_t first) const { return {first, std::min(visible_keys_, first + kKeyTile)}; }

  // out[key][query] = by_key[key] . by_query[query], where `by_query` is transposed.
  void Pair(Range tile, const float* by_key, const float* by_query, float* out) const {
    Multiply(tile.size(), kQueryTile,
             {by_key + tile.begin * stride, stride, 1, by_query, kQueryTile, out, kQueryTile, size,
              false});
  }

  void ComputeScores(Range tile) const { Pair(tile, keys, queries_, scores); }

  // out[feature][query] += the sum over keys of by_key[key][feature] weights[key][query]
  void SumOverKeys(Range tile, const float* by_key, const float* weights, float* out) const {
    Multiply(size, kQueryTile,
             {by_key + tile.begin * stride, 1, stride, weights, kQueryTile, out, kQueryTile,
              tile.size(), true});
  }

  // For the queries from lane `q` on.
  HWY_INLINE QueryLanes LanesAt(Range tile, int64_t q) const {
    return {.scores = scores + q,
            .first_key = tile.begin,
            .last_seen_by_all = args.causal ? first_query_ + q : tile.end,
            .drops = args.dropout.active(),
            .threshold = threshold_,
            .gain = gain_,
            .scale = Splat(args.scale),
            .low_words = hn::LoadU(kWords, &low_words_[q]),
            .high_words = hn::LoadU(kWords, &high_words_[q])};
  }

  const kernels::Attention& args;
  const int64_t index;
  const int64_t size;
  const int64_t stride;
  const Range query_rows;
  const Range key_rows;
  const int64_t padded_keys;
  const float* const keys;    // [key][stride]
  const float* const values;  // [key][stride]
  float* const scores;        // [key in tile][query]

 private:
  static Range RowsOf(const kernels::Sequences& sequences, int64_t sequence) {
    const int32_t* offsets = sequences.offsets.RowAs<int32_t>();
    return {offsets[sequence], offsets[sequence + 1]};
  }

  float* const queries_;  // [feature][query]
  const uint32_t threshold_ = args.dropout.threshold();
  const float gain_ = args.dropout.gain();
  int64_t first_query_ = 0;
  int64_t visible_keys_ = 0;
  std::array<uint32_t, kQueryTile> low_words_{};
  std::array<uint32_t, kQueryTile> high_words_{};
};

using PerQuery = std::array<float, kQueryTile>;

void ScaleQueries(float* by_feature, int64_t features, int64_t q, Vector factor) {
  for (int64_t f = 0; f < features; ++f) {
    float* at = by_feature + f * kQueryTile + q;
    Store(hn::Mul(Load(at), factor), at);
  }
}

// Turns a tile's scores into weights under the new running maximum, and brings what was summed
// under the old one up to date.
void UpdateSoftmax(const Head& head, Range tile, PerQuery& maxima, PerQuery& totals, float* sums) {
  const DType dtype = head.args.value.dtype;
  for (int64_t q = 0; q < kQueryTile; q += kLanes) {
    const QueryLanes lanes = head.LanesAt(tile, q);
    const Vector old_maximum = Load(&maxima[q]);
    Vector maximum = old_maximum;
    for (int64_t key = tile.begin; key < tile.end; ++key) {
      maximum = hn::Max(maximum, lanes.Score(key));
    }
    const Vector correction = Exp(hn::Sub(old_maximum, maximum));
    Vector total = hn::Mul(Load(&totals[q]), correction);
    for (int64_t key = tile.begin; key < tile.end; ++key) {
      const Vector weight = Exp(hn::Sub(lanes.Score(key), maximum));
      total = hn::Add(total, weight);
      Store(RoundTo(dtype, lanes.AfterDropout(key, weight)), lanes.scores + lanes.OffsetOf(key));
    }
    Store(maximum, &maxima[q]);
    Store(total, &totals[q]);
    if (tile.begin > 0) ScaleQueries(sums, head.size, q, correction);
  }
}

void Forward(const kernels::Attention& args, int64_t task, Scratch& scratch) {
  Head head(args, task, scratch);
  float* sums = scratch.Floats(head.stride * kQueryTile);
  for (int64_t first = 0; first < head.query_rows.size(); first += kQueryTile) {
    const Range rows = head.SelectQueries(first);
    std::fill_n(sums, head.stride * kQueryTile, 0.0F);
    PerQuery totals{};
    PerQuery maxima{};
    maxima.fill(-kInfinity);
    for (int64_t key = 0; key < head.visible_keys(); key += kKeyTile) {
      const Range tile = head.KeysAt(key);
      head.ComputeScores(tile);
      UpdateSoftmax(head, tile, maxima, totals, sums);
      head.SumOverKeys(tile, head.values, head.scores, sums);
    }
    for (int64_t q = 0; q < kQueryTile; q += kLanes) {
      ScaleQueries(sums, head.size, q, hn::Div(Splat(1), Load(&totals[q])));
    }
    NarrowTransposed(sums, head.Slice(args.out, rows));
    for (int64_t q = 0; q < rows.size(); ++q) {
      args.log_sum_exp.RowAs<float>(rows.begin + q)[head.index] = maxima[q] + std::log(totals[q]);
    }
  }
}

class Backward {
 public:
  Backward(const kernels::AttentionBackward& args, int64_t task, Scratch& scratch)
      : args_(args),
        head_(args.forward, task, scratch),
        key_sums_(Zeros(scratch, head_.padded_keys * head_.stride)),
        value_sums_(Zeros(scratch, head_.padded_keys * head_.stride)),
        query_sums_(scratch.Floats(head_.stride * kQueryTile)),
        queries_(scratch.Floats(kQueryTile * head_.stride)),
        incoming_(scratch.Floats(kQueryTile * head_.stride)),
        incoming_transposed_(scratch.Floats(head_.stride * kQueryTile)),
        score_gradients_(scratch.Floats(kKeyTile * kQueryTile)) {}

  void Run() {
    for (int64_t first = 0; first < head_.query_rows.size(); first += kQueryTile) {
      const Range rows = head_.SelectQueries(first);
      LoadQueries(rows);
      for (int64_t key = 0; key < head_.visible_keys(); key += kKeyTile) {
        const Range tile = head_.KeysAt(key);
        head_.ComputeScores(tile);
        head_.Pair(tile, head_.values, incoming_transposed_, score_gradients_);
        DifferentiateSoftmax(tile, rows.size());
        SumOverQueries(tile, rows.size(), head_.scores, incoming_, value_sums_);
        SumOverQueries(tile, rows.size(), score_gradients_, queries_, key_sums_);
        head_.SumOverKeys(tile, head_.keys, score_gradients_, query_sums_);
      }
      for (int64_t q = 0; q < kQueryTile; q += kLanes) {
        const Mask sees_one_key = FirstLanes(
            head_.key_rows.size() == 1 ? kLanes : (args_.forward.causal ? 1 : 0) - first - q);
        ScaleQueries(query_sums_, head_.size, q,
                     hn::IfThenZeroElse(sees_one_key, Splat(args_.forward.scale)));
      }
      NarrowTransposed(query_sums_, head_.Slice(args_.query_gradient, rows), args_.monitor);
    }
    StoreByKey(key_sums_, args_.forward.scale, args_.key_gradient);
    StoreByKey(value_sums_, 1, args_.value_gradient);
  }

 private:
  void LoadQueries(Range rows) {
    const Tensor incoming = head_.Slice(args_.out_gradient, rows);
    head_.Widened(head_.Slice(args_.forward.query, rows), rows.size(), queries_);
    head_.Widened(incoming, rows.size(), incoming_);
    WidenTransposed(incoming, incoming_transposed_);
    std::fill_n(query_sums_, head_.stride * kQueryTile, 0.0F);
    for (int64_t q = 0; q < rows.size(); ++q) {
      const Row out(head_.Slice(args_.forward.out, rows), q);
      Vector dot = Splat(0);
      for (int64_t f = 0; f < head_.size; f += kLanes) {
        dot = hn::MulAdd(out.Load(f), Load(incoming_ + q * head_.stride + f), dot);
      }
      expected_[q] = SumOf(dot);
      log_sum_exp_[q] = args_.forward.log_sum_exp.RowAs<float>(rows.begin + q)[head_.index];
    }
  }

  // Replaces scores by weights, and the weights' gradients by the scores'.
  void DifferentiateSoftmax(Range tile, int64_t queries) {
    Meter meter({.stats = args_.monitor.stats});
    const DType dtype = args_.forward.value.dtype;
    for (int64_t q = 0; q < kQueryTile; q += kLanes) {
      const Vector log_sum_exp = Load(&log_sum_exp_[q]);
      const Vector expected = Load(&expected_[q]);
      const Mask real = FirstLanes(queries - q);
      const QueryLanes lanes = head_.LanesAt(tile, q);
      float* const slopes = score_gradients_ + q;
      for (int64_t key = tile.begin; key < tile.end; ++key) {
        const int64_t at = lanes.OffsetOf(key);
        const Vector probability = Exp(hn::Sub(lanes.Score(key), log_sum_exp));
        const Vector weight = lanes.AfterDropout(key, probability);
        const Vector gradient =
            hn::Mul(probability, hn::Sub(lanes.AfterDropout(key, Load(slopes + at)), expected));
        meter.NotePeak(hn::IfThenElseZero(real, gradient));
        Store(RoundTo(dtype, weight), lanes.scores + at);
        Store(RoundTo(dtype, gradient), slopes + at);
      }
    }
    // A strip may reach past the tile, to keys that these queries do not see.
    const int64_t padding = (RoundUp(tile.size(), kStripRows) - tile.size()) * kQueryTile;
    std::fill_n(head_.scores + tile.size() * kQueryTile, padding, 0.0F);
    std::fill_n(score_gradients_ + tile.size() * kQueryTile, padding, 0.0F);
  }

  // out[key][feature] += the sum over queries of weights[key][query] by_query[query][feature]
  void SumOverQueries(Range tile, int64_t queries, const float* weights, const float* by_query,
                      float* out) const {
    const int64_t stride = head_.stride;
    Multiply(tile.size(), head_.size,
             {weights, kQueryTile, 1, by_query, stride, out + tile.begin * stride, stride, queries,
              true});
  }

  void StoreByKey(const float* sums, float scale, const Tensor& gradient) const {
    const Tensor slice = head_.Slice(gradient, head_.key_rows);
    const auto store = [=, stride = head_.stride, monitor = args_.monitor]<typename R>() HWY_ATTR {
      Meter meter(monitor);
      for (int64_t key = 0; key < slice.rows; ++key) {
        const R row(slice, key);
        for (int64_t f = 0; f < slice.columns; f += kLanes)
          meter.Store(row, f, hn::Mul(Load(sums + key * stride + f), Splat(scale)));
      }
    };
    WithRows(store, slice);
  }

  const kernels::AttentionBackward& args_;
  Head head_;
  float* const key_sums_;             // [key][stride]
  float* const value_sums_;           // [key][stride]
  float* const query_sums_;           // [feature][query]
  float* const queries_;              // [query][stride]
  float* const incoming_;             // [query][stride]: the output's gradient.
  float* const incoming_transposed_;  // [feature][query]
  float* const score_gradients_;      // [key in tile][query]
  PerQuery log_sum_exp_{};
  PerQuery expected_{};  // The mean of the weights' gradients under the probabilities.
};

void RunAttention(const kernels::Attention& args, ThreadPool& pool) {
  pool.Run(args.query_sequences.count() * args.heads,
           [&](int64_t task, Scratch& scratch) HWY_ATTR { Forward(args, task, scratch); });
}

void RunAttentionBackward(const kernels::AttentionBackward& args, ThreadPool& pool) {
  pool.Run(args.forward.query_sequences.count() * args.forward.heads,
           [&](int64_t task, Scratch& scratch) HWY_ATTR { Backward(args, task, scratch).Run(); });
}

}  // namespace
}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfstep::cpu {
HS_DISPATCH(Attention)
HS_DISPATCH(AttentionBackward)
}  // namespace halfstep::cpu
#endif
