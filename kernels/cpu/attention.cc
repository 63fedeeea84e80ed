// Attention, one tile of scores at a time with a running softmax, so that no score matrix is held.
// A task is one query head of one sequence. Short sequences go to short_attention.cc.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come before the other headers.

#include <hwy/contrib/math/math-inl.h>

#include "kernels/cpu/entry_points.h"
#include "kernels/cpu/meter-inl.h"
#include "kernels/cpu/short_attention-inl.h"
#include "kernels/cpu/tiled_head-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {
namespace {

constexpr int kKeysAtOnce = 4;

HWY_INLINE void LoadScores(const float* scores, Vector (&vectors)[kKeysAtOnce]) {
  for (int i = 0; i < kKeysAtOnce; ++i) vectors[i] = Load(scores + i * kSide);
}

class Forward {
 public:
  Forward(const Head& head, Scratch& scratch)
      : head_(head, scratch),
        values_(head_.PackByFeature(head.args.value)),
        weights_(head_.method.format == Format::kPairs ? scratch.Floats(kSide * kSide / 2)
                                                       : head_.scores),
        sums_(scratch.Floats(head_.width * kSide)) {}

  void Run() {
    const kernels::Attention& args = head_.args;
    head_.PrefetchForNext(/*pairs=*/1, /*sums=*/1, {args.query, args.out}, {args.key, args.value});
    for (int64_t first = 0; first < head_.query_rows.size(); first += kSide) {
      head_.SelectQueries(first);
      totals_.fill(0);
      maxima_.fill(-kInfinity);
      for (int64_t key = 0; key < head_.VisibleKeys(); key += kSide) {
        head_.SelectKeys(key);
        WithWriter(head_, [&]<typename Writer>() HWY_ATTR { UpdateSoftmax<Writer>(key > 0); });
        head_.SumOverKeys(values_, weights_, sums_);
      }
      StoreResults();
    }
  }

 private:
  // Turns a tile's scores into weights under the new running maximum, and brings what was summed
  // under the old one up to date.
  template <typename Writer>
  HWY_NOINLINE void UpdateSoftmax(bool has_sums) {
    const Vector scale = Splat(head_.args.scale);
    float* const weights = weights_;
    for (int64_t q = 0; q < head_.lanes(); q += kLanes) {
      const float* const scores = head_.scores + q;
      const int64_t keys = head_.KeysSeenBy(q);
      Vector largest[4] = {Splat(-kInfinity), Splat(-kInfinity), Splat(-kInfinity),
                           Splat(-kInfinity)};
      for (int64_t key = 0; key < keys; key += 4) {
        for (int i = 0; i < 4; ++i)
          largest[i] = hn::Max(largest[i], Load(scores + (key + i) * kSide));
      }
      const Vector old_maximum = Load(&maxima_[q]);
      const Vector maximum =
          hn::Max(old_maximum, hn::Mul(scale, hn::Max(hn::Max(largest[0], largest[1]),
                                                      hn::Max(largest[2], largest[3]))));
      const Vector correction = Exp(hn::Sub(old_maximum, maximum));
      const QueryDropout dropout = head_.DropoutAt(q);
      Vector total = hn::Mul(Load(&totals_[q]), correction);
      for (int64_t key = 0; key < keys; key += kKeysAtOnce) {
        Vector terms[kKeysAtOnce];
        LoadScores(scores + key * kSide, terms);
        ExponentiateScores(terms, scale, maximum);
#pragma GCC unroll 4
        for (int i = 0; i < kKeysAtOnce; i += 2) {
          total = hn::Add(total, hn::Add(terms[i], terms[i + 1]));
          Writer(dropout.Apply(key + i, terms[i]), dropout.Apply(key + i + 1, terms[i + 1]))
              .StoreRight(weights, key + i, q);
        }
      }
      Store(maximum, &maxima_[q]);
      Store(total, &totals_[q]);
      if (has_sums) head_.ScaleSums(sums_, q, correction);
    }
  }

  void StoreResults() {
    for (int64_t q = 0; q < head_.lanes(); q += kLanes) {
      const Vector total = Load(&totals_[q]);
      Store(hn::Div(Splat(1), total), &totals_[q]);
      Store(hn::Add(Load(&maxima_[q]), hn::Log(kFloats, total)), &maxima_[q]);
    }
    head_.StoreSums(sums_, totals_, head_.args.out);
    head_.StoreLogSumExp(maxima_.data(), head_.rows());
  }

  TiledHead head_;
  const LeftOperand values_;
  float* const weights_;
  float* const sums_;  // Of SumOverKeys.
  PerQuery totals_{};
  PerQuery maxima_{};
};

class Backward {
 public:
  Backward(const kernels::AttentionBackward& args, const Head& head, Scratch& scratch)
      : args_(args),
        head_(head, scratch),
        values_(head_.PackByKey(args.forward.value)),
        keys_by_feature_(head_.PackByFeature(args.forward.key)),
        key_sums_(head_.NewSumsByKey()),
        value_sums_(head_.NewSumsByKey()),
        query_sums_(scratch.Floats(head_.width * kSide)),
        queries_(scratch.Floats(kSide * head_.width)),
        incoming_(scratch.Floats(kSide * head_.width)),
        incoming_transposed_(scratch.Floats(head_.width * kSide)),
        slopes_(scratch.Floats(kSide * kSide)),
        left_weights_(OperandFor(head_.scores, scratch)),
        left_slopes_(OperandFor(slopes_, scratch)),
        right_slopes_(OperandFor(slopes_, scratch)) {}

  void Run(const GroupSums& group) {
    const kernels::Attention& forward = args_.forward;
    head_.PrefetchForNext(/*pairs=*/2, /*sums=*/3,
                          {forward.query, forward.out, args_.out_gradient, args_.query_gradient},
                          {forward.key, forward.value, args_.key_gradient, args_.value_gradient});
    for (int64_t first = 0; first < head_.query_rows.size(); first += kSide) {
      head_.SelectQueries(first);
      LoadQueries(first);
      for (int64_t key = 0; key < head_.VisibleKeys(); key += kSide) {
        head_.SelectKeys(key);
        head_.Pair(values_, incoming_transposed_, slopes_);
        WithWriter(head_, [&]<typename Writer>() HWY_ATTR { DifferentiateSoftmax<Writer>(); });
        head_.SumOverQueries(left_weights_, incoming_, value_sums_);
        head_.SumOverQueries(left_slopes_, queries_, key_sums_);
        head_.SumOverKeys(keys_by_feature_, right_slopes_, query_sums_);
      }
      PerQuery factors;
      head_.QueryGradientFactors(first, factors);
      head_.StoreSums(query_sums_, factors, args_.query_gradient, args_.monitor);
    }
    group.InTurn(head_, [&](const Destination& keys, const Destination& values) {
      const float one = 1;
      Narrow(key_sums_, head_.width, &forward.scale, 0, keys);
      Narrow(value_sums_, head_.width, &one, 0, values);
    });
  }

 private:
  // Returns memory for a packed form of `tile`, which is `tile` itself if that form is floats.
  float* OperandFor(float* tile, Scratch& scratch) const {
    return head_.method.format == Format::kFloats ? tile : scratch.Floats(2 * kSide * kSide);
  }

  void LoadQueries(int64_t first) {
    const Tensor incoming = head_.OfSelected(args_.out_gradient);
    const Tensor out = head_.OfSelected(args_.forward.out);
    const int64_t width = head_.width;
    PackRight(head_.method, head_.OfSelected(args_.forward.query), false, width, {queries_, width});
    PackRight(head_.method, incoming, false, width, {incoming_, width});
    head_.PackForPairing(args_.out_gradient, incoming_transposed_);
    for (int64_t q = 0; q < head_.lanes(); q += kLanes)
      Store(head_.LogSumExpAt(first + q), &log_sum_exp_[q]);
    const auto multiply = [=, this]<typename R>() HWY_ATTR {
      for (int64_t q = 0; q < head_.lanes(); q += kLanes)
        Store(ExpectedSlopes<R>(out, incoming, q), &expected_[q]);
    };
    WithRows(multiply, out, incoming);
  }

  // Makes the weights from the scores, and the scores' gradients from those of the weights.
  template <typename Writer>
  HWY_NOINLINE void DifferentiateSoftmax() {
    Meter meter({.stats = args_.monitor.stats});
    const Vector scale = Splat(args_.forward.scale);
    const auto [left_weights, left_slopes, right_slopes] =
        std::array{left_weights_, left_slopes_, right_slopes_};
    for (int64_t q = 0; q < head_.lanes(); q += kLanes) {
      const Vector log_sum_exp = Load(&log_sum_exp_[q]);
      const Vector expected = Load(&expected_[q]);
      const QueryDropout dropout = head_.DropoutAt(q);
      const float* const scores = head_.scores + q;
      const float* const slopes = slopes_ + q;
      for (int64_t first = 0, keys = head_.KeysSeenBy(q); first < keys; first += kKeysAtOnce) {
        Vector probabilities[kKeysAtOnce];
        LoadScores(scores + first * kSide, probabilities);
        ExponentiateScores(probabilities, scale, log_sum_exp);
#pragma GCC unroll 4
        for (int pair = 0; pair < kKeysAtOnce; pair += 2) {
          const int64_t key = first + pair;
          Vector weight[2];
          Vector slope[2];
          for (int i = 0; i < 2; ++i) {
            const Vector incoming = dropout.Apply(key + i, Load(slopes + (key + i) * kSide));
            weight[i] = dropout.Apply(key + i, probabilities[pair + i]);
            slope[i] = hn::Mul(probabilities[pair + i], hn::Sub(incoming, expected));
            meter.NotePeak(slope[i]);
          }
          Writer(weight[0], weight[1]).StoreLeft(left_weights, key, q);
          const Writer writer(slope[0], slope[1]);
          writer.StoreLeft(left_slopes, key, q);
          if constexpr (!Writer::kSidesAreAlike) writer.StoreRight(right_slopes, key, q);
        }
      }
    }
  }

  const kernels::AttentionBackward& args_;
  TiledHead head_;
  const LeftOperand values_;
  const LeftOperand keys_by_feature_;
  float* const key_sums_;             // [key][width]
  float* const value_sums_;           // [key][width]
  float* const query_sums_;           // Of SumOverKeys.
  float* const queries_;              // [query][width]
  float* const incoming_;             // [query][width]: the output's gradient.
  float* const incoming_transposed_;  // [feature][query]
  float* const slopes_;               // [key in tile][query]: the weights' gradients.
  float* const left_weights_;
  float* const left_slopes_;  // The scores' gradients, as is the next.
  float* const right_slopes_;
  PerQuery log_sum_exp_{};
  PerQuery expected_{};  // Of ExpectedSlopes.
};

void RunAttention(const kernels::Attention& args, ThreadPool& pool) {
  pool.Run(args.query_sequences.count() * args.heads, [&](int64_t task, Scratch& scratch) HWY_ATTR {
    const Head head(args, task);
    if (!TryShortForward(head, scratch)) Forward(head, scratch).Run();
  });
}

void RunAttentionBackward(const kernels::AttentionBackward& args, ThreadPool& pool) {
  if (args.incoming_monitor) Run(kernels::Measure{args.out_gradient, args.incoming_monitor}, pool);
  const kernels::Attention& forward = args.forward;
  const GroupSums group(args, pool);
  const auto run = [&](int64_t task, Scratch& scratch) HWY_ATTR {
    const Head head(forward, task);
    if (!TryShortBackward(args, head, group, scratch)) Backward(args, head, scratch).Run(group);
  };
  pool.Run(forward.query_sequences.count() * forward.heads, run, forward.group_size());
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
