// How a Trainer finds the cause of a bad attempt.

#include <algorithm>
#include <cmath>

#include "worker/engine/train/trainer.h"

namespace halfstep {

Status Trainer::DiagnoseAttempt(const Work& work, const GradientReducer::Wire& wire,
                                double wire_peak, const Overview& overview,
                                worker::v1::Trained& result) {
  const bool left_out = wire.LeftOut(wire_peak);
  // A bad norm may be another rank's doing. Monitors that were on tell; otherwise all ranks must
  // look.
  const bool watched = work.task.wants_peak() && work.options.recipe->stream == DType::kF16;
  const bool bad_norm = !std::isfinite(result.grad_norm());
  // The first pass shows such a device's overflows as infinities, which the scale cannot go by.
  const bool lacks_magnitudes = device_.traits().rounds_products_early && work.task.wants_peak() &&
                                !work.task.wants_segments();
  if (work.groups.parallel().stages > 1) {
    // The stages can only look together, so they go by what all of them know.
    const std::span ranks = readout_.Floats(overview.ranks);
    const bool bad_sum = !std::isfinite(store_.Summarize(readout_.Floats(overview.gradients)).norm);
    if (ranks[1] == static_cast<float>(work.groups.parallel().size()) &&
        (!std::isfinite(ranks[0]) || (bad_sum && (!watched || lacks_magnitudes))))
      HS_RETURN_IF_ERROR(Replay(work, result));
  } else {
    if (lacks_magnitudes && result.has_fault() && std::isinf(result.stored_peak()))
      HS_RETURN_IF_ERROR(Replay(work, result));
    if (!std::isfinite(result.scores().loss_sum()) || (bad_norm && !watched) ||
        (left_out && !result.has_fault()))
      HS_RETURN_IF_ERROR(LocateNonFinite(work, result));
  }
  if (left_out && !result.has_fault()) return BlameLargestGradient(wire_peak, result);
  if (!check_ || bad_norm || result.has_fault()) return OkStatus();
  HS_ASSIGN_OR_RETURN(
      const std::optional<worker::v1::Fault> mismatch,
      check_->Compare(wire.exact() ? work.slices.count() : work.groups.parallel().dp_size,
                      (wire.buffer ? wire.buffer : store_.gradients()).dtype,
                      gradient_scale_ * wire.factor, gradient_scale_));
  if (mismatch) *result.mutable_fault() = *mismatch;
  return OkStatus();
}

Status Trainer::LocateNonFinite(const Work& work, worker::v1::Trained& result) {
  StageRunner& runner = pipeline_.runner();
  store_.BeginGradients();
  for (int64_t slice = work.mine.begin; slice < work.mine.end; ++slice) {
    runner.batch().Clear();
    HS_RETURN_IF_ERROR(work.Load(slice, runner.batch()));
    const int64_t targets = std::ssize(runner.batch().targets);
    const Range stats = BeginReadout(TensorMonitors::Watch::kEverything, targets);
    const Range scores = readout_.Take(targets);
    device_.Run(
        kernels::Axpby{.x = runner.Forward(work.options), .out = readout_.OnDevice(scores)});
    runner.Backward(nullptr);
    HS_RETURN_IF_ERROR(readout_.Fetch());
    std::optional<worker::v1::Fault> fault = FindingsIn(stats).FirstFault(result.bad_tensor());
    if (!fault) continue;

    const Range positions = work.Positions({slice, slice + 1});
    std::vector<int64_t> non_finite;
    for (int64_t i = 0, row = scores.begin; i < positions.size(); ++i) {
      const int64_t first = std::exchange(
          row, row + work.CountTargets({positions.begin + i, positions.begin + i + 1}));
      if (!std::ranges::all_of(readout_.Floats({first, row}),
                               [](float score) { return std::isfinite(score); }))
        non_finite.push_back(i);
    }
    // A later micro-batch's bad loss outranks this one's bad gradient.
    if (non_finite.empty() && !std::isfinite(result.scores().loss_sum())) continue;
    for (int64_t i = 0; i < positions.size(); ++i) {
      if (non_finite.empty() || std::ranges::binary_search(non_finite, i))
        work.Involve(positions.begin + i, *fault);
    }
    *result.mutable_fault() = *std::move(fault);
    break;
  }
  return OkStatus();
}

Status Trainer::Replay(const Work& work, worker::v1::Trained& result) {
  store_.BeginGradients();
  const Range stats = BeginReadout(TensorMonitors::Watch::kEverything, 0);
  HS_RETURN_IF_ERROR(RunMicroBatches(work, {}, nullptr));
  HS_RETURN_IF_ERROR(readout_.Fetch());
  HS_RETURN_IF_ERROR(work.groups.status());
  std::optional<worker::v1::Fault> fault = FindingsIn(stats).FirstFault(result.bad_tensor());
  if (!fault) return OkStatus();
  if (work.task.wants_peak() && fault->cause() == v1::CAUSE_GRADIENT_OVERFLOW)
    result.set_stored_peak(fault->magnitude());
  work.InvolveAll(*fault);
  *result.mutable_fault() = *std::move(fault);
  return OkStatus();
}

Status Trainer::BlameLargestGradient(double peak, worker::v1::Trained& result) {
  readout_.Begin(store_.statistics_rows());
  const Range rows = readout_.Take(store_.statistics_rows());
  store_.Measure(store_.gradients(), 1 / gradient_scale_, readout_.OnDevice(rows));
  HS_RETURN_IF_ERROR(readout_.Fetch());
  const ParameterStore::GradientSummary own = store_.Summarize(readout_.Floats(rows));
  *result.mutable_fault() =
      MakeFault(std::isfinite(peak) ? v1::CAUSE_WIRE_OVERFLOW : v1::CAUSE_GRADIENT_OVERFLOW,
                (own.first_bad != nullptr ? own.first_bad : own.largest)->name, peak);
  return OkStatus();
}

}  // namespace halfstep
