// Layer normalisation, and the column sums that it shares with biases.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/norm.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come before the other headers.

#include <cmath>

#include "kernels/cpu/entry_points.h"
#include "kernels/cpu/meter-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {
namespace {

// Sums over rows, in two levels whose order depends on the shape alone. body(row, partial) adds a
// row to `partial`, which holds one run of whole vectors for each of `outs`.
template <size_t kOuts, typename Body>
void SumOverRows(const Tensor& in, const std::array<Tensor, kOuts>& outs,
                 const std::array<bool, kOuts>& accumulate, ThreadPool& pool, const Body& body) {
  const int64_t width = RoundUp(in.columns, 16);
  const int64_t stride = width * static_cast<int64_t>(kOuts);
  const int64_t step = std::max<int64_t>(RowsPerTask(in), 64);
  const int64_t blocks = CeilDiv(in.rows, step);
  float* partials = pool.SharedFloats(blocks * stride);
  pool.Run(blocks, [&](int64_t block, Scratch& /*scratch*/) HWY_ATTR {
    std::array<float*, kOuts> partial{};
    for (size_t i = 0; i < kOuts; ++i) partial[i] = partials + block * stride + i * width;
    std::fill_n(partial[0], stride, 0.0F);
    const int64_t end = std::min(in.rows, (block + 1) * step);
    for (int64_t row = block * step; row < end; ++row) body(row, partial);
  });
  for (size_t i = 0; i < kOuts; ++i) {
    const Row out(outs[i], 0);
    for (int64_t c = 0; out && c < in.columns; c += kLanes) {
      Vector sum = Splat(0);
      for (int64_t block = 0; block < blocks; ++block) {
        sum = hn::Add(sum, Load(partials + block * stride + i * width + c));
      }
      out.Store(c, accumulate[i] ? out.AddTo(c, sum) : sum);
    }
  }
}

HWY_INLINE void AddInto(Vector vector, float* sum) { Store(hn::Add(Load(sum), vector), sum); }

void RunColumnSum(const kernels::ColumnSum& args, ThreadPool& pool) {
  const auto run = [&]<typename R>() HWY_ATTR {
    SumOverRows<1>(args.in, {args.out}, {args.accumulate}, pool,
                   [&](int64_t row, std::array<float*, 1> partial) HWY_ATTR {
                     const R in(args.in, row);
                     for (int64_t c = 0, end = args.in.columns; c < end; c += kLanes)
                       AddInto(in.Load(c), partial[0] + c);
                   });
  };
  WithRows(run, args.in);
}

// Normalises up to kLanes rows. Each has a lane for its statistics, so short rows do not each wait
// for sums across lanes, a root and divisions.
template <typename R>
void NormaliseRows(const kernels::Norm& args, Range rows) {
  const int64_t width = args.in.columns;
  const auto mean_over_each_row = [&](const auto& add_term) HWY_ATTR {
    Vector sums[kLanes];
    for (int64_t i = 0; i < kLanes; ++i) {
      Vector sum = Splat(0);
      const R in(args.in, std::min(rows.begin + i, rows.end - 1));
      for (int64_t c = 0; i < rows.size() && c < width; c += kLanes)
        sum = add_term(sum, in.Load(c), i, c);
      sums[i] = sum;
    }
    return hn::Div(SumsOf(sums), Splat(static_cast<float>(width)));
  };
  std::array<float, kLanes> means{};
  const auto add_value = [](Vector sum, Vector value, int64_t, int64_t)
                             HWY_ATTR { return hn::Add(sum, value); };
  if (args.centers) Store(mean_over_each_row(add_value), means.data());

  // A second pass, because the mean of squares less the squared mean cancels badly.
  const Vector variances =
      mean_over_each_row([&](Vector sum, Vector value, int64_t i, int64_t c) HWY_ATTR {
        Vector centred = hn::Sub(value, Splat(means[i]));
        if (!R::kWhole && c + kLanes > width)
          centred = hn::IfThenElseZero(FirstLanes(width - c), centred);
        return hn::MulAdd(centred, centred, sum);
      });
  std::array<float, kLanes> inverses{};
  Store(hn::Div(Splat(1), hn::Sqrt(hn::Add(variances, Splat(args.epsilon)))), inverses.data());

  const R weight(args.weight, 0);
  const R bias(args.bias, 0);
  for (int64_t i = 0; i < rows.size(); ++i) {
    const R in(args.in, rows.begin + i);
    const R out(args.out, rows.begin + i);
    const R later = RowAhead<R>(args.out, rows.begin + i);
    const Vector mean = Splat(means[i]);
    const Vector inverse = Splat(inverses[i]);
    for (int64_t c = 0; c < width; c += kLanes) {
      const Vector unit = hn::Mul(hn::Sub(in.Load(c), mean), inverse);
      later.PrepareToStore(c);
      out.Store(c, hn::MulAdd(unit, weight.Load(c), bias ? bias.Load(c) : Splat(0)));
    }
    auto* statistics = args.statistics.RowAs<float>(rows.begin + i);
    statistics[0] = means[i];
    statistics[1] = inverses[i];
  }
}

void RunNorm(const kernels::Norm& args, ThreadPool& pool) {
  const auto run = [&]<typename R>() HWY_ATTR {
    ForEachRow(CeilDiv(args.in.rows, kLanes), CeilDiv(RowsPerTask(args.in), kLanes), pool,
               [&](int64_t group) HWY_ATTR {
                 NormaliseRows<R>(args,
                                  {group * kLanes, std::min(args.in.rows, (group + 1) * kLanes)});
               });
  };
  WithRows(run, args.in, args.weight, args.bias, args.out);
}

template <typename R>
void DifferentiateRow(const kernels::NormBackward& args, int64_t row,
                      const std::array<float*, 3>& sums) {
  const auto [weight_sums, bias_sums, addend_sums] = sums;
  const int64_t width = args.in.columns;
  const Vector mean = Splat(args.statistics.RowAs<float>(row)[0]);
  const Vector inverse = Splat(args.statistics.RowAs<float>(row)[1]);
  const R in(args.in, row);
  const R weight(args.weight, 0);
  const R incoming(args.out_gradient, row);

  Vector sum = Splat(0);
  Vector dot = Splat(0);
  for (int64_t c = 0; c < width; c += kLanes) {
    const Vector unit = hn::Mul(hn::Sub(in.Load(c), mean), inverse);
    const Vector gradient = incoming.Load(c);
    const Vector unit_gradient = hn::Mul(gradient, weight.Load(c));
    sum = hn::Add(sum, unit_gradient);
    dot = hn::MulAdd(unit_gradient, unit, dot);
    AddInto(hn::Mul(gradient, unit), weight_sums + c);
    AddInto(gradient, bias_sums + c);
  }
  const Vector along_mean = Splat(args.centers ? SumOf(sum) / static_cast<float>(width) : 0);
  const Vector along_unit = Splat(SumOf(dot) / static_cast<float>(width));

  const R addend(args.addend, row);
  const R out(args.in_gradient, row);
  const R later = RowAhead<R>(args.in_gradient, row);
  for (int64_t c = 0; args.addend_sums && c < width; c += kLanes)
    AddInto(addend.Load(c), addend_sums + c);
  Meter meter(args.monitor);
  for (int64_t c = 0; c < width; c += kLanes) {
    const Vector unit = hn::Mul(hn::Sub(in.Load(c), mean), inverse);
    const Vector centred = hn::MulSub(incoming.Load(c), weight.Load(c), along_mean);
    later.PrepareToStore(c);
    meter.Store(out, c,
                addend.AddTo(c, hn::Mul(hn::NegMulAdd(unit, along_unit, centred), inverse)));
  }
}

void RunNormBackward(const kernels::NormBackward& args, ThreadPool& pool) {
  if (args.incoming_monitor) Run(kernels::Measure{args.out_gradient, args.incoming_monitor}, pool);
  const auto run = [&]<typename R>() HWY_ATTR {
    SumOverRows<3>(args.in, {args.weight_gradient, args.bias_gradient, args.addend_sums},
                   {args.accumulate, args.accumulate, args.accumulate_addend_sums}, pool,
                   [&](int64_t row, std::array<float*, 3> partial)
                       HWY_ATTR { DifferentiateRow<R>(args, row, partial); });
  };
  WithRows(run, args.in, args.weight, args.out_gradient, args.addend, args.in_gradient);
}

}  // namespace
}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfstep::cpu {
HS_DISPATCH(ColumnSum)
HS_DISPATCH(Norm)
HS_DISPATCH(NormBackward)
}  // namespace halfstep::cpu
#endif
