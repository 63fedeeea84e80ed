#include "worker/engine/parameters/parameter_store.h"

#include <algorithm>
#include <cmath>

#include "common/spec/spec.h"

namespace halfstep {
namespace {

kernels::UpdateRule RuleOf(const v1::OptimizerSpec& optimizer) {
  if (optimizer.kind() == "sgd") return kernels::UpdateRule::kSgd;
  return optimizer.kind() == "adam" ? kernels::UpdateRule::kAdam : kernels::UpdateRule::kAdamW;
}

}  // namespace

StatusOr<std::unique_ptr<ParameterStore>> ParameterStore::Create(Device& device, const Model& model,
                                                                 const v1::JobSpec& spec,
                                                                 WeightSource source,
                                                                 const ParallelRank& parallel) {
  HS_ASSIGN_OR_RETURN(ParameterLayout layout,
                      ParameterLayout::Make(model, spec.optimizer(), parallel));
  std::unique_ptr<ParameterStore> store(
      new ParameterStore(device, spec, parallel, std::move(layout), std::move(source)));
  const Recipe& recipe = *FindRecipe(spec.precision().recipe());
  store->Allocate(recipe, ChecksEveryUpdate(spec));
  HS_RETURN_IF_ERROR(store->frozen_.Use(recipe.activations, store->source_));
  HS_RETURN_IF_ERROR(Annotate(device.status(), "the model's weights do not fit"));
  store->Bind();
  return store;
}

void ParameterStore::Allocate(const Recipe& recipe, bool checks_updates) {
  whole_masters_ = parallel_.shards == 1 || recipe.stream == recipe.masters;
  const int64_t own = layout_.own.size();
  std::vector<std::pair<Array*, Tensor>> buffers = {
      {&masters_, Tensor::Dense(nullptr, recipe.masters, 1, whole_masters_ ? layout_.size : own)},
      {&gradients_, Tensor::Dense(nullptr, recipe.masters, 1, layout_.size)}};
  const bool sgd = RuleOf(optimizer_) == kernels::UpdateRule::kSgd;
  if (!sgd || optimizer_.momentum() > 0)
    buffers.emplace_back(&first_moments_, Tensor::Dense(nullptr, DType::kF32, 1, own));
  if (!sgd) buffers.emplace_back(&second_moments_, Tensor::Dense(nullptr, DType::kF32, 1, own));

  // One allocation, so that a model which is too large is refused before any memory is taken.
  int64_t bytes = 0;
  for (const auto& [buffer, shape] : buffers) bytes += shape.bytes();
  const Array all = device_.Allocate(DType::kI32, 1, bytes / 4);
  if (!all) return;
  device_.Zero(all);
  std::byte* next = all.data;
  for (const auto& [buffer, shape] : buffers) {
    *buffer = {shape, all.memory};
    buffer->data = std::exchange(next, next + shape.bytes());
  }
  chunks_ = device_.Allocate(DType::kI64, std::ssize(layout_.chunks), kernels::kChunkColumns);
  if (chunks_.rows > 0) device_.Upload(std::as_bytes(std::span(layout_.chunks)), chunks_);
  weight_statistics_ = device_.Allocate(DType::kF32, chunks_.rows, 2);
  if (checks_updates) checksums_ = device_.Allocate(DType::kI64, 1, 2);
}

void ParameterStore::Bind() {
  for (const auto& [parameter, range, primary] : layout_.placements) {
    if (whole_masters_) parameter->master = parameter->ViewIn(masters_, range.begin);
    parameter->gradient = parameter->ViewIn(gradients_, range.begin);
  }
}

int64_t ParameterStore::bytes() const {
  return frozen_.bytes() + masters_.bytes() + gradients_.bytes() + first_moments_.bytes() +
         second_moments_.bytes() + (weights_.data == masters_.data ? 0 : weights_.bytes());
}

Status ParameterStore::Fill(const WeightSource& source) {
  for (const auto& [parameter, range, primary] : layout_.placements) {
    const Range part = Overlap(range, layout_.own);
    const Tensor to =
        OwnPartOf(masters_).Columns({part.begin - layout_.own.begin, part.end - layout_.own.begin});
    HS_RETURN_IF_ERROR(source.Upload(device_, *parameter, part.begin - range.begin, to));
  }
  MastersChanged();
  return device_.status();
}

Status ParameterStore::WithMasters(const WeightSource& source, absl::FunctionRef<Status()> body) {
  Array masters{gradients_.Columns({0, masters_.columns}), gradients_.memory};
  // They know of a weight that the last update held back.
  Array statistics = device_.Allocate(DType::kF32, chunks_.rows, 2);
  HS_RETURN_IF_ERROR(device_.status());
  const auto exchange = [&] {
    std::swap(masters_, masters);
    std::swap(weight_statistics_, statistics);
    weights_ = {};
    Bind();
    device_.Zero(gradients_);  // For the gaps between parameters.
  };
  exchange();
  Status status = Fill(source);
  if (status.ok()) status = body();
  exchange();
  return status;
}

std::vector<Tensor> ParameterStore::StateBuffers() const {
  std::vector<Tensor> buffers = {OwnPartOf(masters_), first_moments_, second_moments_};
  std::erase_if(buffers, [](const Tensor& buffer) { return !buffer; });
  return buffers;
}

std::vector<NamedTensor> ParameterStore::Named(const Tensor& own, const std::string& prefix) const {
  std::vector<NamedTensor> tensors;
  for (const auto& [parameter, range, primary] : layout_.placements) {
    const Range part = Overlap(range, layout_.own);
    if (part.size() == 0) continue;
    tensors.push_back({prefix + parameter->name, parameter->shape,
                       own.Columns({part.begin - layout_.own.begin, part.end - layout_.own.begin}),
                       part.begin - range.begin, primary});
  }
  return tensors;
}

std::vector<NamedTensor> ParameterStore::StateTensors() const {
  constexpr std::array kPrefixes = {"master/", "moment1/", "moment2/"};
  const std::vector<Tensor> buffers = StateBuffers();
  std::vector<NamedTensor> tensors;
  for (size_t i = 0; i < buffers.size(); ++i)
    std::ranges::move(Named(buffers[i], kPrefixes[i]), std::back_inserter(tensors));
  return tensors;
}

void ParameterStore::MastersChanged() {
  weights_ = {};
  if (chunks_.rows > 0)
    device_.Run(kernels::GradientStatistics{
        .gradient = OwnPartOf(masters_), .chunks = chunks_, .out = weight_statistics_});
}

// A collective that is cut short leaves garbage. So a shard's later holders take their own masters
// into the gradients' buffer, unless that is where the masters are for the moment.
void ParameterStore::Gather(const Tensor& whole, const ProcessGroups& groups) const {
  const bool spectator =
      whole.data == masters_.data && masters_.data != gradients_.data && groups.copies().rank() > 0;
  for (int shard = 0; shard < parallel_.shards; ++shard) {
    const Tensor& to = spectator && shard == parallel_.shard ? gradients_ : whole;
    if (const Range range = layout_.ShardRange(shard); range.size() > 0)
      groups.data_parallel().Broadcast(to.Columns(range), groups.FirstHolderOf(shard));
  }
  groups.data_parallel().Join();
  if (const Tensor spare = gradients_.Columns(layout_.own); spectator && spare.columns > 0)
    device_.backend().Zero(spare.data, spare.bytes());
}

Status ParameterStore::UseWeights(DType dtype, const ProcessGroups& groups) {
  HS_RETURN_IF_ERROR(frozen_.Use(dtype, source_));
  const bool gathers_masters = parallel_.shards > 1 && whole_masters_;
  if (gathers_masters) Gather(masters_, groups);
  const bool fresh = !weights_ || weights_.dtype != dtype;
  if (fresh) {
    weights_ = {};
    weights_ = whole_masters_ && dtype == masters_.dtype ? masters_
                                                         : device_.Allocate(dtype, 1, layout_.size);
    for (const auto& [parameter, range, primary] : layout_.placements)
      parameter->weights = parameter->ViewIn(weights_, range.begin);
  }
  if ((fresh || gathers_masters) && weights_.data != masters_.data && masters_.columns > 0)
    device_.Run(
        kernels::Axpby{.x = masters_, .out = whole_masters_ ? weights_ : OwnPartOf(weights_)});
  // With no memory for them, it still takes part.
  if (!whole_masters_)
    Gather(Tensor::Dense(weights_ ? weights_.data : gradients_.data, dtype, 1, layout_.size),
           groups);
  if (!whole_masters_ && !weights_) device_.backend().Zero(gradients_.data, gradients_.bytes());
  // Its own part may not have been written.
  if (!device_.status().ok()) weights_ = {};
  return OkStatus();
}

void ParameterStore::BeginGradients() {
  for (const ParameterLayout::Placement& placement : layout_.placements)
    placement.parameter->gradient_written = false;
}

void ParameterStore::MeasureOwn(const Tensor& own, double scale, const Tensor& out) {
  for (const auto& [chunks, row] : layout_.spans)
    device_.Run(kernels::GradientStatistics{own, chunks_.Rows(chunks), static_cast<float>(scale),
                                            out.Rows({row, row + chunks.size()})});
}

void ParameterStore::Measure(const Tensor& buffer, double scale, const Tensor& out) {
  MeasureOwn(buffer.Columns(layout_.own), scale, out);
}

void ParameterStore::MeasureWeights(const Tensor& out) {
  for (const auto& [chunks, row] : layout_.spans)
    device_.Run(kernels::Axpby{.x = weight_statistics_.Rows(chunks),
                               .out = out.Rows({row, row + chunks.size()})});
}

ParameterStore::GradientSummary ParameterStore::Summarize(std::span<const float> statistics) const {
  GradientSummary summary;
  double squares = 0;
  for (size_t chunk = 0; chunk < layout_.row_owners.size(); ++chunk) {
    squares += statistics[2 * chunk];
    if (chunk == 0 || statistics[2 * chunk + 1] > summary.peak) {
      summary.peak = statistics[2 * chunk + 1];
      summary.largest = layout_.row_owners[chunk];
    }
    if (!std::isfinite(squares) && summary.first_bad == nullptr)
      summary.first_bad = layout_.row_owners[chunk];
  }
  summary.norm = std::sqrt(squares);
  return summary;
}

std::optional<ParameterStore::LargeWeight> ParameterStore::FindLargeWeight(
    std::span<const float> statistics, DType dtype) const {
  for (const DType limit : {DType::kF32, dtype}) {
    for (size_t chunk = layout_.row_owners.size(); chunk-- > 0;) {
      // An update holds back all that is past the largest value, whatever it would round to.
      const float peak = statistics[2 * chunk + 1];
      if (limit == masters_.dtype ? !(peak <= LargestOf(limit)) : !FitsIn(limit, peak))
        return LargeWeight{layout_.row_owners[chunk], peak};
    }
  }
  return std::nullopt;
}

Status ParameterStore::CheckFinite() {
  const Array measured = device_.Allocate(DType::kF32, statistics_rows(), 2);
  device_.Zero(measured);
  std::vector<float> statistics(measured.elements());
  const auto check = [&](DType dtype, const char* what) -> Status {
    HS_RETURN_IF_ERROR(device_.Download(measured, std::as_writable_bytes(std::span(statistics))));
    const std::optional<LargeWeight> large = FindLargeWeight(statistics, dtype);
    if (!large) return OkStatus();
    return Error(StatusCode::kAborted, "{} {} {}; lower optimizer.lr", what, large->parameter->name,
                 std::isfinite(large->magnitude) ? "is too large for FP16" : "is not finite");
  };
  MeasureWeights(measured);
  HS_RETURN_IF_ERROR(check(masters_.dtype, "the weight"));
  const char* what = "the weight";
  for (const Tensor& buffer : StateBuffers()) {
    MeasureOwn(buffer, 1, measured);
    HS_RETURN_IF_ERROR(check(DType::kF32, std::exchange(what, "a moment of")));
  }
  return OkStatus();
}

StatusOr<bool> ParameterStore::HasFrozenDrift() {
  HS_ASSIGN_OR_RETURN(const uint64_t drift, frozen_.Drift());
  return drift != 0;
}

StatusOr<uint64_t> ParameterStore::Digest() {
  HS_ASSIGN_OR_RETURN(const uint64_t digest, DigestOf(device_, StateBuffers()));
  HS_ASSIGN_OR_RETURN(const uint64_t drift, frozen_.Drift());
  return digest + drift;
}

void ParameterStore::Corrupt() {
  if (layout_.chunks.empty()) return;
  const int64_t at = layout_.chunks[layout_.chunks.size() / 2].begin;
  const Tensor weight = OwnPartOf(masters_).Columns({at, at + 1});
  const std::array error = {0.25F};
  device_.Run(kernels::Axpby{
      .x = weight, .y = device_.UploadRow<float>(DType::kF32, error), .out = weight});
  MastersChanged();
}

void ParameterStore::Apply(const Update& update) {
  if (chunks_.rows == 0) return;
  const kernels::UpdateRule rule = RuleOf(optimizer_);
  if (checksums_) device_.Zero(checksums_);
  // An update whose checksums no one noted leaves the next with nothing to be compared with.
  if (std::exchange(update_unnoted_, static_cast<bool>(checksums_))) update_check_.written.reset();
  device_.Run(kernels::OptimizerUpdate{
      .rule = rule,
      .chunks = chunks_,
      .gradient = OwnPartOf(gradients_),
      .gradient_scale = static_cast<float>(update.gradient_scale),
      .learning_rate = static_cast<float>(update.learning_rate),
      .beta1 = rule == kernels::UpdateRule::kSgd ? optimizer_.momentum() : optimizer_.beta1(),
      .beta2 = optimizer_.beta2(),
      .epsilon = static_cast<float>(optimizer_.eps()),
      .step = update.step,
      .master = OwnPartOf(masters_),
      .first_moment = first_moments_,
      .second_moment = second_moments_,
      .weights = weights_.data == masters_.data || !weights_ ? Tensor{} : OwnPartOf(weights_),
      .rounding_key = ChildKey(ChildKey(seed_, "rounding"), update.step),
      .peaks = weight_statistics_.Columns({1, 2}),
      .checksums = checksums_});
}

// Digest is the one kernel that carries integers over, and it keeps equal ones equal.
void ParameterStore::MeasureUpdate(const Tensor& out) {
  for (int64_t i = 0; update_unnoted_ && i < 2; ++i)
    device_.Run(kernels::Digest{checksums_.Columns({i, i + 1}), 0,
                                Tensor::Dense(out.At(i), DType::kI64, 1, 1)});
}

void ParameterStore::NoteUpdate(std::span<const std::byte> measured) {
  if (!std::exchange(update_unnoted_, false)) return;
  std::array<uint64_t, 2> sums{};
  std::ranges::copy(measured, std::as_writable_bytes(std::span(sums)).begin());
  const auto [read, written] = sums;
  update_check_.damaged |= update_check_.written.value_or(read) != read;
  update_check_.written = written;
}

}  // namespace halfstep
