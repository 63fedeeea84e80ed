#include "worker/engine/train/trainer.h"

#include <absl/time/clock.h>

#include <algorithm>
#include <cmath>

#include "common/spec/drills.h"
#include "common/spec/protocol.h"
#include "common/spec/spec.h"

namespace halfstep {
namespace {

// On a grid of `quantum`, if that is not 0, a double holds every sum of losses exactly.
void AddSums(std::span<const float> rows, double quantum, worker::v1::Scores& scores) {
  int64_t correct = 0;
  for (size_t i = 0; i < rows.size(); i += 2) {
    scores.set_loss_sum(scores.loss_sum() +
                        (quantum > 0 ? std::round(rows[i] / quantum) * quantum : rows[i]));
    correct += static_cast<int64_t>(rows[i + 1]);
  }
  AddToSum(scores, "accuracy", static_cast<double>(correct), /*weighted=*/true);
}

bool HasDrill(const worker::v1::TrainTask& task, std::string_view fault, int rank) {
  return std::ranges::any_of(task.drills(), [&](const v1::Drill& drill) {
    return drill.fault() == fault && drill.rank() == rank;
  });
}

TensorMonitors::Watch WatchFor(const worker::v1::TrainTask& task) {
  if (task.wants_segments()) return TensorMonitors::Watch::kEverything;
  return task.wants_peak() ? TensorMonitors::Watch::kFp16Gradients
                           : TensorMonitors::Watch::kNothing;
}

}  // namespace

Trainer::Trainer(Device& device, const Model& model, ParameterStore& store, const v1::JobSpec& spec)
    : device_(device),
      model_(model),
      store_(store),
      seed_(spec.seed()),
      bucket_bytes_(spec.precision().reduce_bucket_bytes()),
      label_smoothing_(static_cast<float>(spec.label_smoothing())),
      checks_updates_(ChecksEveryUpdate(spec)),
      pipeline_(device, model, store.parallel(), store.layout().segments),
      readout_(device),
      own_gradient_(device, store) {
  const DType wire_type = FindRow(kWireFormats, spec.precision().reduce())->dtype;
  if (wire_type != store.gradients().dtype)
    wire_ = device.Allocate(wire_type, 1, store.gradients().columns);
  if (store.parallel().parts() > 1)
    overview_ = device.Allocate(DType::kF32, 2 * store.statistics_rows() + 1, 2);
  if (spec.precision().reduce_check()) check_.emplace(device, store);
}

StatusOr<const Recipe*> Trainer::UseRecipe(const std::string& name, const ProcessGroups& groups) {
  const Recipe* recipe = FindRecipe(name);
  if (recipe == nullptr || recipe->masters != store_.gradients().dtype)
    return Error(StatusCode::kUnimplemented, "this replica cannot run the recipe {}", name);
  HS_RETURN_IF_ERROR(store_.UseWeights(recipe->activations, groups));
  return recipe;
}

StatusOr<Work> Trainer::Prepare(const worker::v1::TrainTask& task, const Dataset& data,
                                const ProcessGroups& groups) {
  const int rank = groups.parallel().rank();
  // With no copy and no checksums, nothing would find it.
  if ((groups.parallel().dp_size > 1 || checks_updates_) && HasDrill(task, "corrupt_replica", rank))
    store_.Corrupt();
  if (groups.parallel().shards > 1) clock_.Enter(PhaseClock::kReduce);
  HS_ASSIGN_OR_RETURN(const Recipe* recipe, UseRecipe(task.recipe(), groups));
  const Slices slices{task.samples(), task.micro_size()};
  const Range mine = task.is_spot_check()
                         ? Range{0, 1}
                         : slices.Of(groups.parallel(), task.rotation(), task.share_ends());
  Work work{task, data, groups, SampleStream(seed_, data.size()), slices, mine};
  // The loss is the mean over the whole batch, however it is split.
  const auto targets = static_cast<double>(
      work.CountTargets({task.first_sample(), task.first_sample() + task.samples()}));
  gradient_scale_ = task.loss_scale() * (task.scales_sum() ? targets : 1);
  work.options = {.recipe = recipe,
                  .training = true,
                  .loss_weight = static_cast<float>(gradient_scale_ / targets),
                  .label_smoothing = label_smoothing_,
                  .recomputes = task.recompute(),
                  .inject_nan = HasDrill(task, "forward_nan", rank),
                  .inject_overflow = HasDrill(task, "gradient_overflow", rank),
                  .inject_out_of_memory = HasDrill(task, "out_of_memory", rank)};
  return work;
}

Range Trainer::BeginReadout(TensorMonitors::Watch watch, int64_t other_rows) {
  const int64_t stats = TensorMonitors::TableSizeFor(std::ssize(model_.segments()));
  readout_.Begin(stats * Readout::kRowsPerStats + other_rows);
  const Range rows = readout_.Take(stats * Readout::kRowsPerStats);
  pipeline_.BeginMonitors(watch, readout_.OnDevice(rows).RowAs<kernels::TensorStats>(), stats);
  return rows;
}

Findings Trainer::FindingsIn(Range stats) {
  const Range segments = store_.layout().segments;
  return {pipeline_.runner().monitors(), readout_.Stats(stats), segments.begin,
          std::ssize(model_.segments()) - segments.end};
}

Status Trainer::RunMicroBatches(const Work& work, const Tensor& sums, GradientReducer* reducer) {
  const auto load = [&](int64_t micro_batch, HostBatch& batch) {
    return work.Load(work.mine.begin + micro_batch, batch);
  };
  const absl::Time start = absl::Now();
  Status status = pipeline_.Run({work.options, work.mine.size(), load, sums, reducer, &clock_},
                                work.groups.pipeline());
  if (const double slowdown = DrillFactors::Of(work.task, work.groups.parallel().rank()).time;
      slowdown > 1) {
    clock_.Enter(PhaseClock::kBackward);
    absl::SleepFor((absl::Now() - start) * (slowdown - 1));
  }
  // Stages that are waiting for this one would never come to the sums. Its error ends their wait.
  if (!status.ok() && work.groups.parallel().stages > 1) return status;
  clock_.Enter(PhaseClock::kReduce);
  if (reducer != nullptr) reducer->Finish();
  clock_.Enter(PhaseClock::kOther);
  return status;
}

Status Trainer::SumPlainly(const Work& work) {
  pipeline_.BeginMonitors();
  SoloCommunicator alone;
  const ProcessGroups nobody(alone);
  GradientReducer unreduced(device_, store_, nobody, bucket_bytes_, {});
  Status status = RunMicroBatches(work, {}, &unreduced);
  check_->SumPlainly(work.groups.all());
  return status;
}

GradientReducer::Wire Trainer::WireFor(const Work& work) {
  const ParallelRank& parallel = work.groups.parallel();
  if (!wire_ || (parallel.size() == 1 && !exact())) return {};
  // Each stage may add a term for a parameter that they share.
  return {.buffer = wire_,
          .factor = work.task.wire_scale() / gradient_scale_,
          .limit = 0x1p62F * kernels::kFixedPointUnit /
                   static_cast<float>(work.slices.count() * parallel.stages),
          .monitor = pipeline_.runner().monitors().OnWire()};
}

// Each row of statistics comes from one rank, and is zero on the others. So their sum is exact,
// and the norm has the bits that it would have on one worker.
Trainer::Overview Trainer::TakeOverview(const ProcessGroups& groups, const Tensor& sums) {
  const int64_t rows = store_.statistics_rows();
  const Overview overview{readout_.Take(rows), readout_.Take(rows), readout_.Take(1)};
  const Tensor own = readout_.OnDevice({overview.gradients.begin, overview.ranks.end});
  const Tensor table = overview_ ? overview_ : own;
  // Through the back end, which a device that has run out of memory no longer calls.
  if (overview_) device_.backend().Zero(table.data, table.bytes());
  if (!overview_ || groups.copies().rank() == 0) {
    store_.Measure(store_.gradients(), 1 / gradient_scale_, table.Rows({0, rows}));
    store_.MeasureWeights(table.Rows({rows, 2 * rows}));
  }
  if (!overview_) return overview;
  const Tensor ranks = table.Rows({2 * rows, 2 * rows + 1});
  if (sums.rows > 0) device_.Run(kernels::ColumnSum{.in = sums, .out = ranks});
  constexpr std::array kOne = {1.0F};
  device_.Upload(std::as_bytes(std::span(kOne)), ranks.Columns({1, 2}));
  groups.all().AllReduce(table);
  groups.all().Join();
  device_.Run(kernels::Axpby{.x = table, .out = own});
  return overview;
}

Status Trainer::Train(const worker::v1::TrainTask& task, const Dataset& data,
                      const ProcessGroups& groups, worker::v1::Trained& result) {
  HS_ASSIGN_OR_RETURN(const Work work, Prepare(task, data, groups));
  clock_.BeginAttempt();
  Status status = Attempt(work, result);
  *result.mutable_timings() = clock_.Take();
  if (absl::IsResourceExhausted(status)) RecoverFromShortage();
  return status;
}

void Trainer::RecoverFromShortage() {
  store_.ForgetWeights();  // The kernel that was to write them may never have run.
  store_.packed().Reset(/*limit_bytes=*/0);
  Release();
}

void Trainer::Release() {
  pipeline_.Release();
  readout_.Release();
  device_.Reset();
}

Status Trainer::Attempt(const Work& work, worker::v1::Trained& result) {
  Status status = check_ ? SumPlainly(work) : OkStatus();

  const Range stats =
      BeginReadout(WatchFor(work.task), work.mine.size() + 2 * store_.statistics_rows() + 4);
  const Range update = readout_.Take(2);
  store_.MeasureUpdate(readout_.OnDevice(update));
  const Range sums = readout_.Take(work.mine.size());
  const GradientReducer::Wire wire = WireFor(work);
  const ParallelRank& parallel = work.groups.parallel();
  const Range own = readout_.Take(1);
  own_gradient_.Begin(parallel.dp_size > 1 ? readout_.OnDevice(own) : Tensor(), 1 / gradient_scale_,
                      DrillFactors::Of(work.task, parallel.rank()).gradient);
  GradientReducer reducer(device_, store_, work.groups, bucket_bytes_, wire, &own_gradient_);
  status.Update(RunMicroBatches(work, readout_.OnDevice(sums), &reducer));
  HS_RETURN_IF_ERROR(status);
  const Overview overview = TakeOverview(work.groups, readout_.OnDevice(sums));
  HS_RETURN_IF_ERROR(readout_.Fetch());
  store_.NoteUpdate(std::as_bytes(readout_.Floats(update)));
  HS_RETURN_IF_ERROR(work.groups.status());

  AddSums(readout_.Floats(sums), loss_quantum(), *result.mutable_scores());
  result.set_worked(work.mine.size() > 0);
  if (result.worked() && work.groups.parallel().is_last_stage()) {
    const Range positions = work.Positions(work.mine);
    result.mutable_scores()->set_weight(static_cast<double>(work.CountTargets(positions)));
    result.mutable_scores()->set_processed_tokens(work.CountInputs(positions));
  }
  const ParameterStore::GradientSummary gradient =
      store_.Summarize(readout_.Floats(overview.gradients));
  result.set_grad_norm(gradient.norm);
  if (parallel.dp_size > 1) result.set_own_norm(std::sqrt(readout_.Floats(own)[0]));
  result.set_grad_peak(gradient.peak);
  result.set_peak_parameter(gradient.largest->name);
  if (gradient.first_bad != nullptr) result.set_bad_tensor(gradient.first_bad->name);
  const Findings findings = FindingsIn(stats);
  const double wire_peak = findings.wire_peak();
  if (wire.buffer && !wire.exact()) result.set_wire_peak(wire_peak);
  if (wire.LeftOut(wire_peak)) result.set_grad_norm(NAN);
  ReportStats(work, findings, result);
  ReportDetails(work, overview, result);

  if (const auto large = store_.FindLargeWeight(readout_.Floats(overview.weights),
                                                work.options.recipe->activations)) {
    *result.mutable_fault() = MakeFault(
        std::isfinite(large->magnitude) ? v1::CAUSE_WEIGHT_TOO_LARGE : v1::CAUSE_NON_FINITE_WEIGHT,
        large->parameter->name, large->magnitude);
    return OkStatus();
  }
  return DiagnoseAttempt(work, wire, wire_peak, overview, result);
}

void Trainer::ReportDetails(const Work& work, const Overview& overview,
                            worker::v1::Trained& result) const {
  if (work.task.wants_locations() && result.worked()) {
    worker::v1::Fault located;
    work.InvolveAll(located);
    result.mutable_locations()->Swap(located.mutable_involved());
  }
  if (!work.task.wants_parameter_norms() || work.groups.parallel().rank() != 0) return;
  const std::span rows = readout_.Floats(overview.gradients);
  for (int64_t row = 0; row < store_.statistics_rows();) {
    const Parameter& parameter = store_.OwnerOfRow(row);
    double squares = 0;
    for (; row < store_.statistics_rows() && &store_.OwnerOfRow(row) == &parameter; ++row)
      squares += rows[2 * row];
    worker::v1::ParameterNorm& out = *result.add_parameter_norms();
    out.set_name(parameter.name);
    out.set_norm(std::sqrt(squares));
  }
}

void Trainer::ReportStats(const Work& work, const Findings& findings,
                          worker::v1::Trained& result) const {
  if (work.task.wants_segments()) findings.DescribeSegments(model_, result);
  // A bad value that nothing came of, such as a logit of minus infinity, is no fault.
  std::optional<worker::v1::Fault> fault =
      std::isfinite(result.grad_norm()) ? std::nullopt : findings.FirstFault(result.bad_tensor());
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
  work.InvolveAll(*fault);
  *result.mutable_fault() = *std::move(fault);
}

void Trainer::Apply(const worker::v1::Decision& decision) {
  clock_.Enter(PhaseClock::kUpdate);
  store_.Apply({.step = decision.step(),
                .learning_rate = decision.lr(),
                .gradient_scale = decision.clip_factor() / gradient_scale_});
  clock_.Enter(PhaseClock::kOther);
}

Status Trainer::CheckUpdate() {
  readout_.Begin(2);
  const Range update = readout_.Take(2);
  store_.MeasureUpdate(readout_.OnDevice(update));
  HS_RETURN_IF_ERROR(readout_.Fetch());
  store_.NoteUpdate(std::as_bytes(readout_.Floats(update)));
  return OkStatus();
}

Status Trainer::Evaluate(const worker::v1::EvaluateTask& task, const Dataset& data,
                         const ProcessGroups& groups, worker::v1::Scores& result) {
  constexpr int64_t kSlicesAtOnce = 256;
  HS_ASSIGN_OR_RETURN(const Recipe* recipe, UseRecipe(task.recipe(), groups));
  const Slices slices{task.training_samples() > 0
                          ? std::min<int64_t>(data.size(), task.training_samples())
                          : data.size(),
                      task.micro_size()};
  const Range mine = slices.Of(groups.parallel());
  pipeline_.BeginMonitors();
  for (int64_t first = mine.begin; first < mine.end; first += kSlicesAtOnce) {
    const auto load = [&](int64_t micro_batch, HostBatch& batch) {
      const Range samples = slices.Samples(first + micro_batch);
      for (int64_t sample = samples.begin; sample < samples.end; ++sample)
        HS_RETURN_IF_ERROR(data.Append(sample, ChildKey(seed_, sample), batch));
      if (groups.parallel().is_last_stage())
        result.set_weight(result.weight() + static_cast<double>(batch.targets.size()));
      return OkStatus();
    };
    const int64_t count = std::min(kSlicesAtOnce, mine.end - first);
    readout_.Begin(count);
    const Range sums = readout_.Take(count);
    HS_RETURN_IF_ERROR(pipeline_.Run({{.recipe = recipe}, count, load, readout_.OnDevice(sums)},
                                     groups.pipeline()));
    HS_RETURN_IF_ERROR(readout_.Fetch());
    AddSums(readout_.Floats(sums), loss_quantum(), result);
  }
  HS_RETURN_IF_ERROR(device_.Synchronize());
  return groups.status();
}

}  // namespace halfstep
