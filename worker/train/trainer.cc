#include "worker/train/trainer.h"

#include <algorithm>
#include <cmath>

namespace halfstep {
namespace {

// On a grid of `quantum`, if that is not 0, a double holds every sum of losses exactly.
void AddSums(std::span<const float> rows, double quantum, v1::Scores& scores) {
  for (size_t i = 0; i < rows.size(); i += 2) {
    scores.set_loss_sum(scores.loss_sum() +
                        (quantum > 0 ? std::round(rows[i] / quantum) * quantum : rows[i]));
    scores.set_correct(scores.correct() + static_cast<int64_t>(rows[i + 1]));
  }
}

bool HasDrill(const v1::TrainTask& task, std::string_view fault, int rank) {
  return std::ranges::any_of(task.drills(), [&](const v1::Drill& drill) {
    return drill.fault() == fault && drill.rank() == rank;
  });
}

Gauges::Watch WatchFor(const v1::TrainTask& task) {
  if (task.wants_segments()) return Gauges::Watch::kEverything;
  return task.wants_peak() ? Gauges::Watch::kFp16Gradients : Gauges::Watch::kNothing;
}

// The lean recipe's weight gradients may be the first to overflow. The sum's statistics name one.
std::optional<v1::Fault> FirstFault(const Findings& findings, const v1::Trained& result) {
  std::optional<v1::Fault> fault = findings.FirstFault();
  if (fault || FitsIn(DType::kF16, findings.weight_gradient_peak())) return fault;
  return MakeFault(v1::CAUSE_GRADIENT_OVERFLOW, result.bad_tensor(),
                   findings.weight_gradient_peak());
}

}  // namespace

Trainer::Trainer(Device& device, const Model& model, ParameterStore& store, const v1::JobSpec& spec)
    : device_(device),
      model_(model),
      store_(store),
      seed_(spec.seed()),
      bucket_bytes_(spec.precision().reduce_bucket_bytes()),
      label_smoothing_(static_cast<float>(spec.label_smoothing())),
      passes_(device, model),
      readout_(device) {
  const DType wire_type = FindRow(kWireFormats, spec.precision().reduce())->dtype;
  if (wire_type != store.gradients().dtype)
    wire_ = device.Allocate(wire_type, 1, store.gradients().columns);
  if (spec.precision().reduce_check()) check_.emplace(device, store);
}

StatusOr<const Recipe*> Trainer::UseRecipe(const std::string& name) {
  const Recipe* recipe = FindRecipe(name);
  if (recipe == nullptr || recipe->masters != store_.gradients().dtype)
    return Error(StatusCode::kUnimplemented, "this replica cannot run the recipe {}", name);
  HS_RETURN_IF_ERROR(store_.UseWeights(recipe->activations));
  return recipe;
}

StatusOr<Work> Trainer::Prepare(const v1::TrainTask& task, const Dataset& data,
                                const Communicator& communicator) {
  if (communicator.size() > 1 && HasDrill(task, "corrupt_replica", communicator.rank()))
    store_.Corrupt();
  HS_ASSIGN_OR_RETURN(const Recipe* recipe, UseRecipe(task.recipe()));
  const Slices slices{task.samples(), task.micro_size()};
  Work work{task, data, SampleStream(seed_, data.size()), slices,
            slices.Of(communicator, task.rotation())};
  // The loss is the mean over the whole batch, however it is split.
  const auto targets = static_cast<double>(
      work.CountTargets({task.first_sample(), task.first_sample() + task.samples()}));
  gradient_scale_ = task.loss_scale() * (task.scales_sum() ? targets : 1);
  work.options = {.recipe = recipe,
                  .training = true,
                  .loss_weight = static_cast<float>(gradient_scale_ / targets),
                  .label_smoothing = label_smoothing_,
                  .recomputes = task.recompute(),
                  .plant_nan = HasDrill(task, "forward_nan", communicator.rank()),
                  .plant_overflow = HasDrill(task, "gradient_overflow", communicator.rank()),
                  .plant_out_of_memory = HasDrill(task, "out_of_memory", communicator.rank())};
  return work;
}

Range Trainer::BeginReadout(Gauges::Watch watch, int64_t other_rows) {
  const int64_t readings = Gauges::ReadingsFor(std::ssize(model_.segments()));
  readout_.Begin(readings * Readout::kRowsPerReading + other_rows);
  const Range rows = readout_.Take(readings * Readout::kRowsPerReading);
  passes_.gauges().Begin(watch, readout_.OnDevice(rows).RowAs<kernels::Reading>(), readings);
  return rows;
}

Status Trainer::Load(const Work& work, int64_t slice) {
  passes_.batch().Clear();
  const Range positions = work.Positions({slice, slice + 1});
  for (int64_t at = positions.begin; at < positions.end; ++at)
    HS_RETURN_IF_ERROR(
        work.data.Append(work.stream.SampleAt(at), work.stream.KeyAt(at), passes_.batch()));
  return OkStatus();
}

Status Trainer::RunPasses(const Work& work, const Tensor& sums, Accumulator& accumulator) {
  Status status;
  for (int64_t row = 0; row < work.mine.size() && device_.status().ok(); ++row) {
    status = Load(work, work.mine.begin + row);
    if (!status.ok()) break;
    accumulator.BeginMicroBatch(/*last=*/row + 1 == work.mine.size());
    clock_.Enter(PhaseClock::kForward);
    const Array scores = passes_.Forward(work.options);
    if (sums) device_.Run(kernels::ColumnSum{.in = scores, .out = sums.Rows({row, row + 1})});
    clock_.Enter(PhaseClock::kBackward);
    passes_.Backward(&accumulator);
  }
  clock_.Enter(PhaseClock::kReduce);
  accumulator.Finish();
  clock_.Enter(PhaseClock::kOther);
  return status;
}

Status Trainer::SumPlainly(const Work& work, Communicator& communicator) {
  passes_.gauges().Begin();
  SoloCommunicator alone;
  Accumulator unreduced(device_, model_, store_, alone, bucket_bytes_, {});
  Status status = RunPasses(work, {}, unreduced);
  check_->SumPlainly(communicator);
  return status;
}

Accumulator::Wire Trainer::WireFor(const Work& work, const Communicator& communicator) {
  if (!wire_ || (communicator.size() == 1 && !exact())) return {};
  return {.buffer = wire_,
          .factor = work.task.wire_scale() / gradient_scale_,
          .limit = 0x1p62F * kernels::kFixedPointUnit / static_cast<float>(work.slices.count()),
          .gauge = passes_.gauges().OnWire()};
}

Status Trainer::Train(const v1::TrainTask& task, const Dataset& data, Communicator& communicator,
                      v1::Trained& result) {
  HS_ASSIGN_OR_RETURN(const Work work, Prepare(task, data, communicator));
  clock_.BeginAttempt();
  Status status = Attempt(work, communicator, result);
  *result.mutable_effort() = clock_.Take();
  if (absl::IsResourceExhausted(status)) Release();
  return status;
}

void Trainer::Release() {
  passes_.Release();
  readout_.Release();
  device_.Reset();
}

Status Trainer::Attempt(const Work& work, Communicator& communicator, v1::Trained& result) {
  Status status = check_ ? SumPlainly(work, communicator) : OkStatus();

  const Range readings =
      BeginReadout(WatchFor(work.task), work.mine.size() + 2 * store_.statistics_rows());
  const Range sums = readout_.Take(work.mine.size());
  const Range gradient_rows = readout_.Take(store_.statistics_rows());
  const Range weight_rows = readout_.Take(store_.statistics_rows());
  const Accumulator::Wire wire = WireFor(work, communicator);
  Accumulator accumulator(device_, model_, store_, communicator, bucket_bytes_, wire);
  status.Update(RunPasses(work, readout_.OnDevice(sums), accumulator));
  store_.Measure(store_.gradients(), 1 / gradient_scale_, readout_.OnDevice(gradient_rows));
  device_.Run(
      kernels::Axpby{.x = store_.weight_statistics(), .out = readout_.OnDevice(weight_rows)});
  HS_RETURN_IF_ERROR(readout_.Fetch());
  HS_RETURN_IF_ERROR(status);
  HS_RETURN_IF_ERROR(communicator.status());

  AddSums(readout_.Floats(sums), loss_quantum(), *result.mutable_scores());
  result.mutable_scores()->set_tokens(
      work.mine.size() > 0 ? work.CountTargets(work.Positions(work.mine)) : 0);
  const ParameterStore::GradientSummary gradient = store_.Summarize(readout_.Floats(gradient_rows));
  result.set_grad_norm(gradient.norm);
  result.set_grad_peak(gradient.peak);
  result.set_peak_parameter(gradient.largest->name);
  if (gradient.first_bad != nullptr) result.set_bad_tensor(gradient.first_bad->name);
  const Findings findings(passes_.gauges(), readout_.Readings(readings));
  const double wire_peak = findings.wire_peak();
  if (wire.buffer && !wire.exact()) result.set_wire_peak(wire_peak);
  if (wire.LeftOut(wire_peak)) result.set_grad_norm(NAN);
  ReportReadings(work, findings, result);

  if (const auto large =
          store_.FindLargeWeight(readout_.Floats(weight_rows), work.options.recipe->activations)) {
    *result.mutable_fault() = MakeFault(
        std::isfinite(large->magnitude) ? v1::CAUSE_WEIGHT_TOO_LARGE : v1::CAUSE_NON_FINITE_WEIGHT,
        large->parameter->name, large->magnitude);
    return OkStatus();
  }
  return Examine(work, wire, communicator.size(), wire_peak, result);
}

Status Trainer::Examine(const Work& work, const Accumulator::Wire& wire, int ranks,
                        double wire_peak, v1::Trained& result) {
  const bool left_out = wire.LeftOut(wire_peak);
  // A bad norm may be another rank's doing. Gauges that were on tell; otherwise all ranks must
  // look.
  const bool watched = work.task.wants_peak() && work.options.recipe->stream == DType::kF16;
  const bool bad_norm = !std::isfinite(result.grad_norm());
  if (!std::isfinite(result.scores().loss_sum()) || (bad_norm && !watched) ||
      (left_out && !result.has_fault()))
    HS_RETURN_IF_ERROR(Autopsy(work, result));
  if (left_out && !result.has_fault()) return BlameLargestGradient(wire_peak, result);
  if (!check_ || bad_norm || result.has_fault()) return OkStatus();
  HS_ASSIGN_OR_RETURN(const std::optional<v1::Fault> mismatch,
                      check_->Compare(wire.exact() ? work.slices.count() : ranks,
                                      (wire.buffer ? wire.buffer : store_.gradients()).dtype,
                                      gradient_scale_ * wire.factor, gradient_scale_));
  if (mismatch) *result.mutable_fault() = *mismatch;
  return OkStatus();
}

Status Trainer::BlameLargestGradient(double peak, v1::Trained& result) {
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

void Trainer::ReportReadings(const Work& work, const Findings& findings,
                             v1::Trained& result) const {
  if (work.task.wants_segments()) findings.DescribeSegments(model_, result);
  // A bad value that nothing came of, such as a logit of minus infinity, is no fault.
  std::optional<v1::Fault> fault =
      std::isfinite(result.grad_norm()) ? std::nullopt : FirstFault(findings, result);
  if (work.task.wants_peak()) {
    auto largest = findings.StoredPeak();
    if (store_.gradients().dtype == DType::kF16) {
      const double summed =
          std::isfinite(result.grad_norm()) ? result.grad_peak() * gradient_scale_ : 0;
      largest = std::max(
          largest, {std::max(summed, findings.weight_gradient_peak()), result.peak_parameter()});
    }
    result.set_stored_peak(fault ? fault->magnitude() : largest.first);
    result.set_overflow_place(fault ? fault->place() : 0);
    result.mutable_peak_tensor()->assign(largest.second);
  }
  if (!fault) return;
  const Range positions = work.Positions(work.mine);
  for (int64_t at = positions.begin; at < positions.end; ++at) work.Involve(at, *fault);
  *result.mutable_fault() = *std::move(fault);
}

Status Trainer::Autopsy(const Work& work, v1::Trained& result) {
  store_.BeginGradients();
  for (int64_t slice = work.mine.begin; slice < work.mine.end; ++slice) {
    HS_RETURN_IF_ERROR(Load(work, slice));
    const int64_t targets = std::ssize(passes_.batch().targets);
    const Range readings = BeginReadout(Gauges::Watch::kEverything, targets);
    const Range scores = readout_.Take(targets);
    device_.Run(
        kernels::Axpby{.x = passes_.Forward(work.options), .out = readout_.OnDevice(scores)});
    passes_.Backward(nullptr);
    HS_RETURN_IF_ERROR(readout_.Fetch());
    std::optional<v1::Fault> fault =
        FirstFault({passes_.gauges(), readout_.Readings(readings)}, result);
    if (!fault) continue;

    const Range positions = work.Positions({slice, slice + 1});
    std::vector<int64_t> spoilt;
    for (int64_t i = 0, row = scores.begin; i < positions.size(); ++i) {
      const int64_t first = std::exchange(
          row, row + work.CountTargets({positions.begin + i, positions.begin + i + 1}));
      if (!std::ranges::all_of(readout_.Floats({first, row}),
                               [](float score) { return std::isfinite(score); }))
        spoilt.push_back(i);
    }
    // A later micro-batch's bad loss outranks this one's bad gradient.
    if (spoilt.empty() && !std::isfinite(result.scores().loss_sum())) continue;
    for (int64_t i = 0; i < positions.size(); ++i) {
      if (spoilt.empty() || std::ranges::binary_search(spoilt, i))
        work.Involve(positions.begin + i, *fault);
    }
    *result.mutable_fault() = *std::move(fault);
    break;
  }
  return OkStatus();
}

void Trainer::Apply(const v1::Decision& decision) {
  clock_.Enter(PhaseClock::kUpdate);
  store_.Apply({.step = decision.step(),
                .learning_rate = decision.lr(),
                .gradient_scale = decision.clip_factor() / gradient_scale_});
  clock_.Enter(PhaseClock::kOther);
}

Status Trainer::Evaluate(const v1::EvaluateTask& task, const Dataset& data,
                         const Communicator& communicator, v1::Scores& result) {
  HS_ASSIGN_OR_RETURN(const Recipe* recipe, UseRecipe(task.recipe()));
  const Slices slices{data.size(), task.micro_size()};
  const Range mine = slices.Of(communicator);
  passes_.gauges().Begin();
  for (int64_t slice = mine.begin; slice < mine.end; ++slice) {
    passes_.batch().Clear();
    for (int64_t sample = slices.Samples(slice).begin; sample < slices.Samples(slice).end;
         ++sample) {
      HS_RETURN_IF_ERROR(data.Append(sample, ChildKey(seed_, sample), passes_.batch()));
      result.set_tokens(result.tokens() + data.CountTargets(sample));
    }
    readout_.Begin(1);
    const Range sums = readout_.Take(1);
    device_.Run(kernels::ColumnSum{.in = passes_.Forward({.recipe = recipe}),
                                   .out = readout_.OnDevice(sums)});
    HS_RETURN_IF_ERROR(readout_.Fetch());
    AddSums(readout_.Floats(sums), loss_quantum(), result);
  }
  return OkStatus();
}

}  // namespace halfstep
