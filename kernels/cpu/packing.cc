// A source reads a tensor as a matrix of words, and a sink stores those in a packed form. Each
// layout is one of each, with a plain or a transposing copy between them.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/packing.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come before the other headers.

#include <bit>

#include "kernels/cpu/meter-inl.h"
#include "kernels/cpu/packing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {
namespace {

// A word is one value as FP32; or two BF16 values, from kRows rows and kColumns columns.
template <DType kType, int kRows = 1, int kColumns = 1>
class Source {
 public:
  explicit Source(const Tensor& tensor)
      : data_(tensor.data),
        row_bytes_(tensor.stride * SizeOf(kType)),
        rows_(tensor.rows),
        columns_(tensor.columns) {}

  // Words before these lie wholly within the tensor.
  int64_t whole_rows() const { return rows_ / kRows; }
  int64_t whole_columns() const { return columns_ / kColumns; }

  HWY_INLINE Vector LoadWhole(int64_t row, int64_t column) const {
    return Decode(data_ + row * kRows * row_bytes_, row_bytes_, column);
  }

  // Loads kLanes rows, all of which are whole.
  HWY_INLINE void LoadSquare(int64_t row, int64_t column, Vector (&square)[kLanes]) const {
    const std::byte* data = data_ + row * kRows * row_bytes_ + column * kColumns * SizeOf(kType);
#pragma GCC unroll 16
    for (int64_t i = 0; i < kLanes; ++i, data = NextRow(data, kRows * row_bytes_))
      square[i] = Decode(data, row_bytes_, 0);
  }

  // Reads zeros for what lies outside the tensor.
  HWY_INLINE Vector Load(int64_t row, int64_t column) const {
    if (row * kRows >= rows_ || column * kColumns >= columns_) return Splat(0);
    if (row < whole_rows() && column + kLanes <= whole_columns()) return LoadWhole(row, column);
    return LoadEdge(*this, row, column);
  }

 private:
  static HWY_INLINE Vector Decode(const std::byte* row, int64_t row_bytes, int64_t column) {
    if constexpr (kColumns == 2) {
      return LoadAs(DType::kF32, row, column);
    } else if constexpr (kRows == 2) {
      const Words even = hn::PromoteTo(
          kWords, hn::LoadU(kHalfWords, reinterpret_cast<const uint16_t*>(row) + column));
      return hn::Or(hn::BitCast(kFloats, even), LoadAs(kType, row + row_bytes, column));
    } else {
      return LoadAs(kType, row, column);
    }
  }

  static HWY_NOINLINE Vector LoadEdge(Source source, int64_t row, int64_t column) {
    alignas(Vector) std::array<std::byte, kRows * sizeof(Vector)> padded{};
    const int64_t count = std::min(kLanes * kColumns, source.columns_ - column * kColumns);
    for (int64_t i = 0; i < kRows && row * kRows + i < source.rows_; ++i) {
      std::memcpy(
          &padded[i * sizeof(Vector)],
          source.data_ + (row * kRows + i) * source.row_bytes_ + column * kColumns * SizeOf(kType),
          count * SizeOf(kType));
    }
    return Decode(padded.data(), sizeof(Vector), 0);
  }

  const std::byte* data_;
  int64_t row_bytes_;
  int64_t rows_;
  int64_t columns_;
};

enum class Encoding : uint8_t { kAsRead, kSplitLeft, kSplitRight };

template <Encoding kEncoding>
class Sink {
 public:
  explicit Sink(const Panels& to)
      : to_(to), shift_(std::countr_zero(static_cast<uint64_t>(to.panel_columns))) {}

  int64_t stride() const { return to_.stride; }

  // Returns the place of a vector. The one below it is stride() words on.
  HWY_INLINE float* At(int64_t row, int64_t column) const {
    float* const start = to_.data + row * to_.stride;
    if constexpr (kEncoding == Encoding::kSplitLeft) return start + SplitValues::PlaceOf(column);
    return start + (column >> shift_) * to_.panel_stride + (column & (to_.panel_columns - 1));
  }

  static HWY_INLINE void Put(Vector words, float* place) {
    if constexpr (kEncoding == Encoding::kSplitLeft) return SplitValues(words).StoreLeft(place, 0);
    Store(kEncoding == Encoding::kSplitRight ? SplitValues(words).AsRight() : words, place);
  }

 private:
  Panels to_;
  int shift_;
};

// The size of a packed operand, in words, and whether it is the transpose of its source.
struct Extent {
  int64_t rows;
  int64_t columns;
  bool transposed;
};

// Goes down a few rows before it goes across, so that a head's short rows spend little on loops.
template <typename From, typename To>
HWY_NOINLINE void CopyRows(const From from, const To to, int64_t rows, int64_t columns) {
  constexpr int64_t kBlockRows = 4;
  const int64_t whole_rows = std::min(rows, from.whole_rows()) / kBlockRows * kBlockRows;
  const int64_t whole = std::min(columns, from.whole_columns()) / kLanes * kLanes;
  for (int64_t r = 0; r < whole_rows; r += kBlockRows) {
    for (int64_t c = 0; c < whole; c += kLanes) {
      float* const place = to.At(r, c);
      for (int64_t i = 0; i < kBlockRows; ++i)
        To::Put(from.LoadWhole(r + i, c), place + i * to.stride());
    }
  }
  for (int64_t r = whole == columns ? whole_rows : 0; r < rows; ++r) {
    for (int64_t c = r < whole_rows ? whole : 0; c < columns; c += kLanes)
      To::Put(from.Load(r, c), to.At(r, c));
  }
}

template <typename From, typename To>
HWY_NOINLINE void CopyTransposed(const From from, const To to, int64_t rows, int64_t columns) {
  for (int64_t c = 0; c < columns; c += kLanes) {
    const int64_t whole = c + kLanes <= from.whole_rows() ? from.whole_columns() : 0;
    for (int64_t r = 0; r < rows; r += kLanes) {
      Vector square[kLanes];
      if (HWY_LIKELY(r + kLanes <= whole)) {
        from.LoadSquare(c, r, square);
      } else {
        alignas(Vector) float edge[kLanes * kLanes];
#pragma GCC unroll 1
        for (int64_t i = 0; i < kLanes; ++i) Store(from.Load(c + i, r), edge + i * kLanes);
        for (int64_t i = 0; i < kLanes; ++i) square[i] = Load(edge + i * kLanes);
      }
      Transpose(square);
      float* place = to.At(r, c);
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i, place = NextRow(place, to.stride()))
        To::Put(square[i], place);
    }
  }
}

template <typename From, Encoding kEncoding = Encoding::kAsRead>
void Copy(const Tensor& from, const Panels& to, const Extent& extent) {
  if (extent.transposed)
    return CopyTransposed(From(from), Sink<kEncoding>(to), extent.rows, extent.columns);
  CopyRows(From(from), Sink<kEncoding>(to), extent.rows, extent.columns);
}

void Pack(Format format, bool is_left, const Tensor& from, const Panels& to, const Extent& extent) {
  using Halves = Source<DType::kF16>;
  if (format == Format::kSplit) {
    return is_left ? Copy<Halves, Encoding::kSplitLeft>(from, to, extent)
                   : Copy<Halves, Encoding::kSplitRight>(from, to, extent);
  }
  if (format == Format::kPairs) {
    const bool depth_is_along_rows = is_left != extent.transposed;
    return depth_is_along_rows ? Copy<Source<DType::kBF16, 1, 2>>(from, to, extent)
                               : Copy<Source<DType::kBF16, 2, 1>>(from, to, extent);
  }
  if (from.dtype == DType::kF16) return Copy<Halves>(from, to, extent);
  if (from.dtype == DType::kBF16) return Copy<Source<DType::kBF16>>(from, to, extent);
  Copy<Source<DType::kF32>>(from, to, extent);
}

}  // namespace

void PackLeft(const Method& method, const Tensor& from, bool transposed, int64_t rows, float* to,
              int64_t stride) {
  Pack(method.format, /*is_left=*/true, from, {to, stride},
       {rows, method.Steps(transposed ? from.rows : from.columns), transposed});
}

void PackRight(const Method& method, const Tensor& from, bool transposed, int64_t columns,
               const Panels& to) {
  Pack(method.format, /*is_left=*/false, from, to,
       {method.Steps(transposed ? from.columns : from.rows), columns, transposed});
}

void Narrow(const float* from, int64_t stride, const float* factors, int64_t factor_stride,
            const Destination& destination) {
  const auto copy = [=, to = destination.to, addends = destination.addend,
                     monitor = destination.monitor]<typename R>() HWY_ATTR {
    using Floats = std::conditional_t<R::kWhole, WholeRow<DType::kF32>, Row>;
    Meter meter(monitor);
    for (int64_t r = 0; r < to.rows; ++r) {
      const Vector factor = Splat(factors[r * factor_stride]);
      const Floats addend(addends, r);
      const R row(to, r);
      for (int64_t c = 0; c < to.columns; c += kLanes)
        meter.Store(row, c, addend.AddTo(c, hn::Mul(Load(from + r * stride + c), factor)));
    }
  };
  WithRows(copy, destination.to);
}

void NarrowTransposed(const float* from, int64_t stride, const float* factors, const Tensor& to,
                      const kernels::TensorMonitor& monitor) {
  const auto copy = [=]<typename R>() HWY_ATTR {
    Meter meter(monitor);
    for (int64_t r = 0; r < to.rows; r += kLanes) {
      const Vector factor = Load(factors + r);
      for (int64_t c = 0; c < to.columns; c += kLanes) {
        Vector square[kLanes];
        const float* row = from + c * stride + r;
        for (int64_t i = 0; i < kLanes; ++i, row = NextRow(row, stride))
          square[i] = hn::Mul(Load(row), factor);
        Transpose(square);
        for (int64_t i = 0; i < std::min(kLanes, to.rows - r); ++i)
          meter.Store(R(to, r + i), c, square[i]);
      }
    }
  };
  WithRows(copy, to);
}

}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
