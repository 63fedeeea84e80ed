// One head of attention: where its operands lie, and the steps that every way to compute it shares.
//
// Highway includes this once for each instruction set, so the guard toggles.
#if defined(HALFSTEP_KERNELS_CPU_HEAD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFSTEP_KERNELS_CPU_HEAD_INL_H_
#undef HALFSTEP_KERNELS_CPU_HEAD_INL_H_
#else
#define HALFSTEP_KERNELS_CPU_HEAD_INL_H_
#endif

#include <atomic>
#include <thread>

#include "kernels/cpu/math-inl.h"
#include "kernels/cpu/packing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {

// One query head of one sequence.
class Head {
 public:
  // `task` counts the heads of all sequences.
  Head(const kernels::Attention& attention, int64_t task)
      : args(attention),
        sequence(task / args.heads),
        index(task % args.heads),
        group(index / args.group_size()),
        size(args.head_size()),
        query_rows(RowsOf(args.query_sequences)),
        key_rows(RowsOf(args.key_sequences)) {}

  bool is_last() const {
    return index + 1 == args.heads && sequence + 1 == args.query_sequences.count();
  }
  // Returns the head of the next task, or after the last task this one.
  Head Next() const { return {args, sequence * args.heads + index + (is_last() ? 0 : 1)}; }

  Range columns() const { return {index * size, (index + 1) * size}; }
  Tensor OfQueries(const Tensor& tensor) const {
    return tensor.Rows(query_rows).Columns(columns());
  }
  Tensor OfKeys(const Tensor& tensor) const {
    return tensor.Rows(key_rows).Columns({group * size, (group + 1) * size});
  }

  // Returns the tensors' rows for up to `count` queries from position `first` on.
  Range QueryRowsFrom(int64_t first, int64_t count) const {
    return {query_rows.begin + first, std::min(query_rows.end, query_rows.begin + first + count)};
  }

  // Returns how many keys the queries before position `end` see.
  int64_t KeysSeenBefore(int64_t end) const {
    return args.causal ? std::min({key_rows.size(), query_rows.size(), end}) : key_rows.size();
  }

  // Writes the head's values of Attention::log_sum_exp, for these `rows` of that tensor.
  HWY_INLINE void StoreLogSumExp(const float* from, Range rows) const {
    float* const to = args.log_sum_exp.RowAs<float>(rows.begin) + index;
    for (int64_t q = 0; q < rows.size(); ++q) to[q * args.log_sum_exp.stride] = from[q];
  }

  // Returns those values for the vector of queries from position `first` on. Past the last query
  // they are infinity, which gives a lane no weight.
  HWY_INLINE Vector LogSumExpAt(int64_t first) const {
    const Tensor& all = args.log_sum_exp;
    const int64_t last = query_rows.size() - 1;
    const int64_t start = std::min(first, last);
    const auto rows = hn::Min(hn::Iota(kIntegers, 0), hn::Set(kIntegers, last - start));
    const Vector values =
        hn::GatherIndex(kFloats, all.RowAs<float>(query_rows.begin + start) + index,
                        hn::Mul(rows, hn::Set(kIntegers, all.stride)));
    return hn::IfThenElse(FirstLanes(query_rows.size() - first), values, Splat(kInfinity));
  }

  // Gives the factors on the sums that make the gradients of the queries from position `first` on.
  // A query that sees only one key has no gradient.
  template <size_t kCount>
  HWY_INLINE void QueryGradientFactors(int64_t first, std::array<float, kCount>& factors) const {
    factors.fill(key_rows.size() == 1 ? 0 : args.scale);
    if (args.causal && first == 0) factors[0] = 0;
  }

  const kernels::Attention& args;
  const int64_t sequence;
  const int64_t index;
  const int64_t group;  // The index of its head of keys and values.
  const int64_t size;
  const Range query_rows;
  const Range key_rows;

 private:
  Range RowsOf(const kernels::Sequences& sequences) const {
    const int32_t* offsets = sequences.offsets.RowAs<int32_t>();
    return {offsets[sequence], offsets[sequence + 1]};
  }
};

// Replaces each score with exp(scale * score - shift).
template <size_t kCount>
HWY_INLINE void ExponentiateScores(Vector (&scores)[kCount], Vector scale, Vector shift) {
  for (Vector& score : scores) score = hn::Sub(hn::Mul(score, scale), shift);
  ExpOfNegative(scores);
}

// Returns the mean of the weights' gradients under the probabilities, for a vector of queries from
// row `first` on. That is the dot product of a query's output and the output's gradient.
template <typename R>
HWY_INLINE Vector ExpectedSlopes(const Tensor& out, const Tensor& incoming, int64_t first) {
  Vector dots[kLanes];
  constexpr int64_t kAtOnce = std::min<int64_t>(kLanes, 4);
  for (int64_t i = 0; i < kLanes; i += kAtOnce) {
    Vector sums[kAtOnce];
    for (Vector& sum : sums) sum = Splat(0);
    for (int64_t f = 0; f < out.columns; f += kLanes) {
#pragma GCC unroll 4
      for (int64_t j = 0; j < kAtOnce; ++j) {
        const int64_t row = std::min(first + i + j, out.rows - 1);
        sums[j] = hn::MulAdd(R(out, row).Load(f), R(incoming, row).Load(f), sums[j]);
      }
    }
    for (int64_t j = 0; j < kAtOnce; ++j) dots[i + j] = sums[j];
  }
  return SumsOf(dots);
}

// The dropout masks of one vector of queries. It is a copy, so that a loop may keep it in registers
// across its stores.
struct QueryDropout {
  // `key` counts from `first_key`.
  HWY_INLINE Vector Apply(int64_t key, Vector vector) const {
    if (HWY_LIKELY(!active)) return vector;
    return hn::Mul(vector, DropoutFactors(low_words, high_words, hn::Set(kWords, first_key + key),
                                          threshold, gain));
  }

  // For the keys from `key` on.
  template <size_t kCount>
  HWY_INLINE void Apply(int64_t key, Vector (&vectors)[kCount]) const {
    if (HWY_LIKELY(!active)) return;
#pragma GCC unroll 8
    for (Vector& vector : vectors) vector = Apply(key++, vector);
  }

  bool active;
  int64_t first_key;
  uint32_t threshold;
  float gain;
  Words low_words;
  Words high_words;
};

// The dropout masks of up to kQueries queries of a head.
template <int64_t kQueries>
class HeadDropout {
 public:
  explicit HeadDropout(const Head& head) : dropout_(head.args.dropout), head_(head.index) {}

  // Moves to the queries in these `rows` of the tensors.
  HWY_INLINE void Select(Range rows) {
    for (int64_t q = 0; dropout_.active() && q < rows.size(); ++q) {
      const uint64_t key =
          dropout_.RowKey(dropout_.token_keys.RowAs<uint64_t>()[rows.begin + q], head_);
      low_words_[q] = static_cast<uint32_t>(key);
      high_words_[q] = static_cast<uint32_t>(key >> 32);
    }
  }

  // Returns the masks of the vector at `q` of the selected queries.
  HWY_INLINE QueryDropout At(int64_t q, int64_t first_key) const {
    return {dropout_.active(),
            first_key,
            threshold_,
            gain_,
            hn::LoadU(kWords, &low_words_[q]),
            hn::LoadU(kWords, &high_words_[q])};
  }

 private:
  const kernels::Dropout& dropout_;
  const int64_t head_;
  const uint32_t threshold_ = dropout_.threshold();
  const float gain_ = dropout_.gain();
  std::array<uint32_t, kQueries> low_words_{};
  std::array<uint32_t, kQueries> high_words_{};
};

// The gradients of the keys and values that a group of query heads share. Each head adds its own in
// turn, so their order does not depend on the threads.
class GroupSums {
 public:
  GroupSums(const kernels::AttentionBackward& args, ThreadPool& pool)
      : args_(args), group_size_(args.forward.group_size()) {
    const Tensor& key = args.forward.key;
    const int64_t elements = group_size_ > 1 ? key.elements() : 0;
    const int64_t groups = args.forward.query_sequences.count() * args.forward.heads / group_size_;
    float* const shared = pool.SharedFloats(2 * elements + groups);
    const auto sums_at = [&](float* data) {
      return Tensor::Dense(reinterpret_cast<std::byte*>(data), DType::kF32, key.rows, key.columns);
    };
    keys_ = sums_at(shared);
    values_ = sums_at(shared + elements);
    turns_ = shared + 2 * elements;
    std::fill_n(turns_, groups, 0.0F);
  }

  // Waits for the turn of `head`, and calls store(keys, values) with the Destinations of its two
  // gradients. The last head of a group writes the outputs.
  template <typename Store>
  HWY_INLINE void InTurn(const Head& head, const Store& store) const {
    const int64_t place = head.index - head.group * group_size_;
    const auto destination = [&](const Tensor& shared, const Tensor& out) {
      const Tensor earlier = place == 0 ? Tensor{} : head.OfKeys(shared);
      return place + 1 == group_size_ ? Destination{head.OfKeys(out), earlier, args_.monitor}
                                      : Destination{head.OfKeys(shared), earlier};
    };
    // The head before this one in its group has begun, and is as long as this one.
    const std::atomic_ref turn(
        turns_[(head.sequence * head.args.heads + head.index) / group_size_]);
    while (place > 0 && turn.load(std::memory_order_acquire) < static_cast<float>(place))
      std::this_thread::yield();
    store(destination(keys_, args_.key_gradient), destination(values_, args_.value_gradient));
    if (place + 1 < group_size_)
      turn.store(static_cast<float>(place + 1), std::memory_order_release);
  }

 private:
  const kernels::AttentionBackward& args_;
  const int64_t group_size_;
  Tensor keys_;    // As Attention::key, in FP32.
  Tensor values_;  // As Attention::value, in FP32.
  float* turns_;   // For each sequence and group, how many of its heads have added theirs.
};

}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
