// What the tiled forward and backward passes of attention share: one head's packed operands, and
// its tiles of scores.
//
// Tiles are transposed: a row is a key, and each query has a lane of its own. A query's maximum and
// sum then need no work across lanes, and a tile is already laid out as the next product's operand.
//
// Highway includes this once for each instruction set, so the guard toggles.
#if defined(HALFSTEP_KERNELS_CPU_TILED_HEAD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFSTEP_KERNELS_CPU_TILED_HEAD_INL_H_
#undef HALFSTEP_KERNELS_CPU_TILED_HEAD_INL_H_
#else
#define HALFSTEP_KERNELS_CPU_TILED_HEAD_INL_H_
#endif

#include "kernels/cpu/amx.h"
#include "kernels/cpu/head-inl.h"
#include "kernels/cpu/packing-inl.h"
#include "kernels/cpu/prefetcher.h"
#include "kernels/cpu/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {

// The queries and the keys in a tile of scores.
inline constexpr int64_t kSide = 64;
// The most rows that vector units multiply at once.
inline constexpr int kStripRows = 8;
using PerQuery = std::array<float, kSide>;

// Computes `rows` rows of up to kVectors vectors, or of fewer if that covers `columns`.
template <Right kRight, int kVectors>
HWY_NOINLINE void MultiplyStrips(int64_t rows, int64_t columns, Product product) {
  if constexpr (kVectors > 1) {
    if (columns <= (kVectors - 1) * kLanes)
      return MultiplyStrips<kRight, kVectors - 1>(rows, columns, product);
  }
  // A narrow tile needs more rows to keep the multipliers busy.
  constexpr int kRows = kVectors <= kTileVectors / 2 ? kStripRows : kStripRows / 2;
  for (int64_t r = 0; r < rows; r += kRows) {
    MultiplyTile<kRows, kVectors, kRight>(product);
    product.a += kRows * product.a_row_stride;
    product.c += kRows * product.c_stride;
  }
}

// How probabilities and their gradients are rounded and stored as the operands of products. Rows
// of keys go in twos, which is what pairs of BF16 values need. A left operand's rows are
// kLeftStride apart, and a right operand's kSide. As floats, either may overwrite the scores.
template <DType kType, Format kFormat = Format::kFloats>
class WeightWriter {
 public:
  static constexpr bool kSidesAreAlike = kFormat == Format::kFloats;
  static constexpr int64_t kLeftStride = Method{.format = kFormat}.LeftWords(kSide);

  // `even` is for a key of an even number, and `odd` for the next.
  HWY_INLINE WeightWriter(Vector even, Vector odd) : even_(Round(even)), odd_(Round(odd)) {}

  // For a sum over the keys.
  HWY_INLINE void StoreRight(float* tile, int64_t key, int64_t query) const {
    if constexpr (kFormat == Format::kPairs)
      return Store(JoinUpperHalves(hn::BitCast(kWords, even_), hn::BitCast(kWords, odd_)),
                   tile + key * (kSide / 2) + query);
    float* const to = tile + key * kSide + query;
    Store(kFormat == Format::kSplit ? SplitValues(even_).AsRight() : even_, to);
    Store(kFormat == Format::kSplit ? SplitValues(odd_).AsRight() : odd_, to + kSide);
  }

  // For a sum over the queries.
  HWY_INLINE void StoreLeft(float* tile, int64_t key, int64_t query) const {
    StoreRow(even_, tile + key * kLeftStride, query);
    StoreRow(odd_, tile + (key + 1) * kLeftStride, query);
  }

 private:
  // For pairs, only the upper halves count. Every NaN here has a lower half of zeros, so no carry
  // turns it into a number.
  static HWY_INLINE Vector Round(Vector values) {
    if constexpr (kFormat != Format::kPairs) return RoundTo(kType, values);
    return hn::BitCast(kFloats, RoundToUpperHalf(values));
  }

  static HWY_INLINE void StoreRow(Vector values, float* row, int64_t query) {
    if constexpr (kFormat == Format::kFloats) return Store(values, row + query);
    if constexpr (kFormat == Format::kSplit) return SplitValues(values).StoreLeft(row, query);
    StoreBytes(UpperHalves(hn::BitCast(kWords, values)),
               reinterpret_cast<std::byte*>(row) + 2 * query);
  }

  static HWY_INLINE void StoreBytes(HalfWords halves, std::byte* to) {
    std::memcpy(to, &halves, 2 * kLanes);
  }

  Vector even_;
  Vector odd_;
};

// A head that moves through tiles of queries, and for each through the tiles of keys that those
// see.
class TiledHead : public Head {
 public:
  TiledHead(const Head& head, Scratch& scratch)
      : Head(head),
        method(MethodFor(args.query.dtype)),
        width(RoundUp(size, grain())),
        padded_keys(RoundUp(key_rows.size(), grain())),
        scores(scratch.Floats(kSide * kSide)),
        amx_(method),
        scratch_(scratch),
        keys_(PackByKey(args.key)),
        queries_(scratch.Floats(width * kSide)),
        dropout_(*this) {}

  // Returns the head's slice of the selected queries' rows.
  Tensor OfSelected(const Tensor& tensor) const { return tensor.Rows(rows_).Columns(columns()); }

  // Has the slices of these tensors that the next head will use fetched while this head is
  // computed, with so many calls of Pair and of the two sums for each tile. A long head takes long
  // enough not to need it.
  void PrefetchForNext(int pairs, int sums, std::initializer_list<Tensor> by_query,
                       std::initializer_list<Tensor> by_key) {
    if (is_last() || key_rows.size() > 512) return;
    const int64_t tiles = CeilDiv(query_rows.size(), kSide);
    const auto blocks = [&](int64_t step) {
      return args.causal ? CeilDiv(query_rows.size(), step) + tiles * (tiles - 1) / 2
                         : tiles * CeilDiv(key_rows.size(), kSide);
    };
    const int64_t portions = (pairs * blocks(grain()) + sums * blocks(strip())) /
                             (std::ssize(by_query) + std::ssize(by_key));
    const Head next = Next();
    for (const Tensor& tensor : by_query)
      next_[prefetchers_++] = {next.OfQueries(tensor), portions};
    for (const Tensor& tensor : by_key) next_[prefetchers_++] = {next.OfKeys(tensor), portions};
  }

  // Packs the head's keys or values for Pair.
  LeftOperand PackByKey(const Tensor& tensor) const {
    const int64_t stride = RoundUp(method.LeftWords(size), 16);
    float* packed = scratch_.Floats(padded_keys * stride);
    PackLeft(method, OfKeys(tensor), false, padded_keys, packed, stride);
    return {packed, stride};
  }

  // Packs the head's keys or values for SumOverKeys. Only AMX needs them really transposed.
  LeftOperand PackByFeature(const Tensor& tensor) const {
    if (method.on_amx()) {
      const int64_t stride = method.LeftWords(padded_keys) | 16;
      float* packed = scratch_.Floats(width * stride);
      PackLeft(method, OfKeys(tensor), true, width, packed, stride);
      return {packed, stride};
    }
    if (method.format == Format::kFloats && tensor.data == args.key.data)
      return {keys_.data, 1, keys_.row_stride};
    float* packed = scratch_.Floats(method.Steps(padded_keys) * width);
    PackRight(method, OfKeys(tensor), false, width, {packed, width});
    return {packed, 1, width};
  }

  // Returns memory for SumOverQueries, with zeros for the keys that no query sees.
  float* NewSumsByKey() const {
    float* const sums = scratch_.Floats(padded_keys * width);
    const int64_t seen = std::min(padded_keys, args.causal ? query_rows.size() : padded_keys);
    std::fill(sums + seen * width, sums + padded_keys * width, 0.0F);
    return sums;
  }

  // Packs the selected queries' rows of `tensor` for Pair, into width * kSide floats.
  void PackForPairing(const Tensor& tensor, float* to) const {
    PackRight(method, OfSelected(tensor), true, lanes_, {to, kSide});
  }

  // Moves to the tile of queries that starts at position `first`.
  void SelectQueries(int64_t first) {
    first_query_ = first;
    rows_ = QueryRowsFrom(first, kSide);
    lanes_ = RoundUp(rows_.size(), method.on_amx() ? kAmxBlock : kLanes);
    PackForPairing(args.query, queries_);
    dropout_.Select(rows_);
  }
  // The selected queries' rows in the tensors, and their number with the padding.
  Range rows() const { return rows_; }
  int64_t lanes() const { return lanes_; }
  int64_t VisibleKeys() const { return KeysSeenBefore(first_query_ + rows_.size()); }

  // Moves to the tile of keys that starts at position `first`, and computes its unscaled scores.
  // They are minus infinity where they are masked or padding.
  void SelectKeys(int64_t first) {
    first_key_ = first;
    tile_keys_ = std::min(kSide, VisibleKeys() - first);
    is_diagonal_ = args.causal && first == first_query_;
    Pair(keys_, queries_, scores);
    const int64_t keys = tile_keys_;
    for (int64_t q = 0; q < lanes_; q += kLanes) {
      float* const column = scores + q;
      const int64_t end = KeysSeenBy(q);
      int64_t key = keys;
      if (is_diagonal_ && q < keys) {
        for (int64_t i = 1; i < kLanes; ++i) {
          float* const at = column + (q + i) * kSide;
          Store(hn::IfThenElse(FirstLanes(i), Splat(-kInfinity), Load(at)), at);
        }
        key = std::min(keys, q + kLanes);
      }
      for (; key < end; ++key) Store(Splat(-kInfinity), column + key * kSide);
    }
  }

  // Returns how many of the tile's keys, with padding, have scores for the vector of queries at
  // `q`.
  int64_t KeysSeenBy(int64_t q) const {
    return std::min(RoundUp(tile_keys_, grain()), is_diagonal_ ? RoundUp(q + 1, grain()) : kSide);
  }

  HWY_INLINE QueryDropout DropoutAt(int64_t q) const { return dropout_.At(q, first_key_); }

  // out[key][query] = by_key[key] . by_query[query]
  void Pair(const LeftOperand& by_key, const float* by_query, float* out) const {
    ForEachBlock(tile_keys_, grain(), [&](Range keys) HWY_ATTR {
      const int64_t q = keys.begin;
      Multiply(
          RoundUp(keys.size(), grain()), lanes_ - q,
          {by_key.data + (first_key_ + keys.begin) * by_key.row_stride, by_key.row_stride, 1,
           by_query + q, kSide, out + keys.begin * kSide + q, kSide, method.Steps(size), false});
    });
  }

  // Adds to each query's `sums` the sum over keys of weights[key][query] by_feature[feature][key].
  // The first tile of keys overwrites them. They are [query][feature], or on AMX [feature][query],
  // since its tiles cannot read `weights` by columns.
  void SumOverKeys(const LeftOperand& by_feature, const float* weights, float* sums) const {
    if (method.on_amx()) {
      return ForEachBlock(tile_keys_, strip(), [&](Range keys) HWY_ATTR {
        const int64_t first = first_key_ + keys.begin;
        const int64_t q = keys.begin;
        Multiply(width, lanes_ - q,
                 {by_feature.data + method.LeftWords(first), by_feature.row_stride, 1,
                  weights + method.Steps(keys.begin) * kSide + q, kSide, sums + q, kSide,
                  method.Steps(keys.size()), first > 0});
      });
    }
    ForEachBlock(rows_.size(), strip(), [&](Range queries) HWY_ATTR {
      Multiply(queries.size(), size,
               {weights + queries.begin, 1, kSide,
                by_feature.data + method.Steps(first_key_) * by_feature.step_stride,
                by_feature.step_stride, sums + queries.begin * width, width,
                method.Steps(is_diagonal_ ? std::min(tile_keys_, queries.end) : tile_keys_),
                first_key_ > 0});
    });
  }

  // Multiplies what SumOverKeys has summed for the vector of queries at `q` by their `factors`.
  HWY_INLINE void ScaleSums(float* sums, int64_t q, Vector factors) const {
    const auto scale = [](float* at, Vector by) HWY_ATTR { Store(hn::Mul(Load(at), by), at); };
    if (method.on_amx()) {
      for (int64_t f = 0, end = size; f < end; ++f) scale(sums + f * kSide + q, factors);
      return;
    }
    std::array<float, kLanes> each;
    Store(factors, each.data());
    for (int64_t f = 0, end = size, stride = width; f < end; f += kLanes) {
      for (int64_t i = 0; i < kLanes; ++i) scale(sums + (q + i) * stride + f, Splat(each[i]));
    }
  }

  // Rounds what SumOverKeys has summed, times the queries' `factors`, into their rows of `tensor`.
  void StoreSums(const float* sums, const PerQuery& factors, const Tensor& tensor,
                 const kernels::TensorMonitor& monitor = {}) const {
    if (method.on_amx())
      return NarrowTransposed(sums, kSide, factors.data(), OfSelected(tensor), monitor);
    Narrow(sums, width, factors.data(), 1, {.to = OfSelected(tensor), .monitor = monitor});
  }

  // out[key][feature] += the sum over queries of weights[key][query] by_query[query][feature]
  // The first tile of queries that sees a key overwrites its row.
  void SumOverQueries(const float* weights, const float* by_query, float* out) const {
    const bool accumulate = first_query_ > (args.causal ? first_key_ : 0);
    const int64_t stride = method.LeftWords(kSide);
    ForEachBlock(tile_keys_, strip(), [&](Range keys) HWY_ATTR {
      const int64_t q = keys.begin;
      Multiply(keys.size(), size,
               {weights + keys.begin * stride + method.LeftWords(q), stride, 1,
                by_query + method.Steps(q) * width, width, out + (first_key_ + keys.begin) * width,
                width, method.Steps(rows_.size() - q), accumulate});
    });
  }

  const Method method;
  const int64_t width;  // The size, with padding.
  const int64_t padded_keys;
  float* const scores;  // [key in tile][query]

 private:
  // Sizes are padded to a multiple of this, and the causal mask skips squares of this side.
  int64_t grain() const { return method.on_amx() ? kAmxBlock : 16; }
  // The two sums skip smaller squares, since no vector of theirs runs across keys or queries.
  int64_t strip() const { return method.on_amx() ? kAmxBlock : kStripRows; }

  // Calls body(part) for parts of so many keys or queries: one part, or on the diagonal parts of
  // `step`, so that products can skip what is masked. On the diagonal, the first query that sees a
  // part of the keys is part.begin, and elsewhere both are 0.
  template <typename Body>
  HWY_INLINE void ForEachBlock(int64_t count, int64_t step, const Body& body) const {
    if (!is_diagonal_) step = kSide;
    for (int64_t i = 0; i < count; i += step) body(Range{i, std::min(count, i + step)});
  }

  // Rounds `rows` and `columns` up to no more than the grain.
  void Multiply(int64_t rows, int64_t columns, Product product) const {
    if (prefetching_ < prefetchers_ && !next_[prefetching_].Advance()) ++prefetching_;
    if (method.on_amx()) return MultiplyOnAmx(method.format, rows, columns, product);
    constexpr int kVectors = kLanes >= 16 ? 4 : 3;
    for (; columns > 0; columns -= kVectors * kLanes) {
      method.format == Format::kPairs
          ? MultiplyStrips<Right::kPairs, kVectors>(rows, columns, product)
          : MultiplyStrips<Right::kSingles, kVectors>(rows, columns, product);
      product.b += kVectors * kLanes;
      product.c += kVectors * kLanes;
    }
  }

  const AmxScope amx_;
  Scratch& scratch_;
  const LeftOperand keys_;
  float* const queries_;  // [feature][query]
  HeadDropout<kSide> dropout_;
  mutable std::array<Prefetcher, 8> next_;
  size_t prefetchers_ = 0;
  mutable size_t prefetching_ = 0;  // They take turns, so that a product pays for only one.
  Range rows_;
  int64_t lanes_ = 0;
  int64_t first_query_ = 0;
  int64_t first_key_ = 0;
  int64_t tile_keys_ = 0;
  bool is_diagonal_ = false;
};

// Calls body<Writer>(), with the WeightWriter for `head`.
template <typename Body>
HWY_INLINE void WithWriter(const TiledHead& head, const Body& body) {
  const Format format = head.method.format;
  if (format == Format::kPairs)
    return body.template operator()<WeightWriter<DType::kBF16, Format::kPairs>>();
  if (format == Format::kSplit)
    return body.template operator()<WeightWriter<DType::kF16, Format::kSplit>>();
  const DType dtype = head.args.value.dtype;
  if (dtype == DType::kF16) return body.template operator()<WeightWriter<DType::kF16>>();
  if (dtype == DType::kBF16) return body.template operator()<WeightWriter<DType::kBF16>>();
  body.template operator()<WeightWriter<DType::kF32>>();
}

}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
