#include "worker/train/parameter_store.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "worker/train/parameter_groups.h"

namespace halfstep {
namespace {

// The gradient norm is summed over these, so a change of size would change its bits.
constexpr int64_t kChunkElements = 32768;

kernels::UpdateRule RuleOf(const v1::OptimizerSpec& optimizer) {
  if (optimizer.kind() == "sgd") return kernels::UpdateRule::kSgd;
  return optimizer.kind() == "adam" ? kernels::UpdateRule::kAdam : kernels::UpdateRule::kAdamW;
}

}  // namespace

StatusOr<std::unique_ptr<ParameterStore>> ParameterStore::Create(Device& device, const Model& model,
                                                                 const v1::JobSpec& spec,
                                                                 WeightSource source) {
  std::unique_ptr<ParameterStore> store(new ParameterStore(device, model, spec, std::move(source)));
  const Recipe& recipe = *FindRecipe(spec.precision().recipe());
  store->Allocate(recipe.masters, store->Place(model));
  HS_RETURN_IF_ERROR(store->frozen_.Use(recipe.activations, store->source_));
  HS_RETURN_IF_ERROR(Annotate(
      device.status(), fmt::format("a model of {} parameters does not fit; {}",
                                   store->parameter_count() + store->frozen_.parameter_count(),
                                   spec.model().has_pretrained() && !spec.model().has_lora()
                                       ? "train only a model.lora"
                                       : "make model.config smaller")));
  store->Bind();
  HS_RETURN_IF_ERROR(store->CutChunks());
  return store;
}

void ParameterStore::Bind() {
  for (const auto& [parameter, range] : placements_) {
    parameter->master = parameter->ViewIn(masters_, range.begin);
    parameter->gradient = parameter->ViewIn(gradients_, range.begin);
  }
}

void ParameterStore::Allocate(DType masters, int64_t size) {
  std::vector<std::pair<Array*, DType>> buffers = {{&masters_, masters}, {&gradients_, masters}};
  const bool sgd = RuleOf(optimizer_) == kernels::UpdateRule::kSgd;
  if (!sgd || optimizer_.momentum() > 0) buffers.emplace_back(&first_moments_, DType::kF32);
  if (!sgd) buffers.emplace_back(&second_moments_, DType::kF32);

  // One allocation, so that a model which is too large is refused before any memory is taken.
  int64_t bytes = 0;
  for (const auto& [buffer, dtype] : buffers) bytes += size * SizeOf(dtype);
  const Array all = device_.Allocate(DType::kI32, 1, bytes / 4);
  if (!all) return;
  device_.Zero(all);
  std::byte* next = all.data;
  for (const auto& [buffer, dtype] : buffers) {
    *buffer = {Tensor::Dense(next, dtype, 1, size), all.memory};
    next += buffer->bytes();
  }
}

int64_t ParameterStore::Place(const Model& model) {
  int64_t size = 0;
  ready_after_.resize(model.segments().size());
  for (size_t segment = model.segments().size(); segment-- > 0;) {
    for (Parameter* parameter : std::views::reverse(model.segments()[segment].parameters)) {
      if (parameter->frozen) continue;
      placements_.push_back({parameter, {size, size + parameter->elements()}});
      size += parameter->footprint();
    }
    ready_after_[segment] = size;
  }
  return size;
}

Status ParameterStore::CutChunks() {
  std::vector<kernels::Chunk> chunks;
  ParameterGroups groups(optimizer_);
  for (const auto& [parameter, range] : placements_) {
    const auto [decay, rate_factor] = groups.Assign(*parameter);
    for (int64_t begin = range.begin; begin < range.end; begin += kChunkElements) {
      chunks.push_back({begin, static_cast<int32_t>(std::min(kChunkElements, range.end - begin)),
                        decay, rate_factor});
      chunk_owners_.push_back(parameter);
    }
  }
  chunks_ = device_.Allocate(DType::kI64, std::ssize(chunks), kernels::kChunkColumns);
  device_.Upload(std::as_bytes(std::span(chunks)), chunks_);
  weight_statistics_ = device_.Allocate(DType::kF32, chunks_.rows, 2);
  HS_RETURN_IF_ERROR(groups.CheckAllMatched());
  return device_.status();
}

int64_t ParameterStore::bytes() const {
  return frozen_.bytes() + masters_.bytes() + gradients_.bytes() + first_moments_.bytes() +
         second_moments_.bytes() + (weights_.data == masters_.data ? 0 : weights_.bytes());
}

int64_t ParameterStore::parameter_count() const {
  int64_t count = 0;
  for (const Placement& placement : placements_) count += placement.range.size();
  return count;
}

Status ParameterStore::Fill(const WeightSource& source) {
  for (const Placement& placement : placements_)
    HS_RETURN_IF_ERROR(source.Upload(device_, *placement.parameter, placement.parameter->master));
  MastersChanged();
  return device_.status();
}

Status ParameterStore::WithMasters(const WeightSource& source, absl::FunctionRef<Status()> body) {
  // They know of a weight that the last update held back.
  Array statistics = device_.Allocate(DType::kF32, chunks_.rows, 2);
  HS_RETURN_IF_ERROR(device_.status());
  const auto exchange = [&] {
    std::swap(masters_, gradients_);
    std::swap(weight_statistics_, statistics);
    weights_ = {};
    Bind();
  };
  device_.Zero(gradients_);  // For the rows that pad a matrix.
  exchange();
  Status status = Fill(source);
  if (status.ok()) status = body();
  exchange();
  return status;
}

std::vector<Tensor> ParameterStore::StateBuffers() const {
  std::vector<Tensor> buffers = {masters_, first_moments_, second_moments_};
  std::erase_if(buffers, [](const Tensor& buffer) { return !buffer; });
  return buffers;
}

std::vector<NamedTensor> ParameterStore::Named(const Tensor& buffer,
                                               const std::string& prefix) const {
  std::vector<NamedTensor> tensors;
  tensors.reserve(placements_.size());
  for (const auto& [parameter, range] : placements_) {
    tensors.push_back({prefix + parameter->name, parameter->shape, buffer.Columns(range)});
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
  Measure(masters_, 1, weight_statistics_);
}

Status ParameterStore::UseWeights(DType dtype) {
  HS_RETURN_IF_ERROR(frozen_.Use(dtype, source_));
  if (weights_ && weights_.dtype == dtype) return OkStatus();
  weights_ = masters_;
  if (dtype != masters_.dtype) {
    weights_ = device_.Allocate(dtype, 1, masters_.columns);
    device_.Run(kernels::Axpby{.x = masters_, .out = weights_});
  }
  for (const auto& [parameter, range] : placements_)
    parameter->weights = parameter->ViewIn(weights_, range.begin);
  return OkStatus();
}

void ParameterStore::BeginGradients() {
  for (const Placement& placement : placements_) placement.parameter->gradient_written = false;
}

void ParameterStore::Measure(const Tensor& buffer, double scale, const Tensor& out) {
  device_.Run(kernels::GradientStatistics{
      .gradient = buffer, .chunks = chunks_, .scale = static_cast<float>(scale), .out = out});
}

ParameterStore::GradientSummary ParameterStore::Summarize(std::span<const float> statistics) const {
  GradientSummary summary;
  double squares = 0;
  for (size_t chunk = 0; chunk < chunk_owners_.size(); ++chunk) {
    squares += statistics[2 * chunk];
    if (chunk == 0 || statistics[2 * chunk + 1] > summary.peak) {
      summary.peak = statistics[2 * chunk + 1];
      summary.largest = chunk_owners_[chunk];
    }
    if (!std::isfinite(squares) && summary.first_bad == nullptr)
      summary.first_bad = chunk_owners_[chunk];
  }
  summary.norm = std::sqrt(squares);
  return summary;
}

std::optional<ParameterStore::LargeWeight> ParameterStore::FindLargeWeight(
    std::span<const float> statistics, DType dtype) const {
  for (const DType limit : {DType::kF32, dtype}) {
    for (size_t chunk = chunk_owners_.size(); chunk-- > 0;) {
      // An update holds back all that is past the largest value, whatever it would round to.
      const float peak = statistics[2 * chunk + 1];
      if (limit == masters_.dtype ? !(peak <= LargestOf(limit)) : !FitsIn(limit, peak))
        return LargeWeight{chunk_owners_[chunk], peak};
    }
  }
  return std::nullopt;
}

Status ParameterStore::CheckFinite() {
  const Array scratch = device_.Allocate(DType::kF32, chunks_.rows, 2);
  std::vector<float> statistics(scratch.elements());
  const auto check = [&](const Tensor& measured, DType dtype, const char* what) -> Status {
    HS_RETURN_IF_ERROR(device_.Download(measured, std::as_writable_bytes(std::span(statistics))));
    const std::optional<LargeWeight> large = FindLargeWeight(statistics, dtype);
    if (!large) return OkStatus();
    return Error(StatusCode::kAborted, "{} {} {}; lower optimizer.lr", what, large->parameter->name,
                 std::isfinite(large->magnitude) ? "is too large for FP16" : "is not finite");
  };
  HS_RETURN_IF_ERROR(check(weight_statistics_, masters_.dtype, "the weight"));
  for (const Tensor& buffer : StateBuffers()) {
    Measure(buffer, 1, scratch);
    HS_RETURN_IF_ERROR(
        check(scratch, DType::kF32, buffer.data == masters_.data ? "the weight" : "a moment of"));
  }
  return OkStatus();
}

StatusOr<uint64_t> ParameterStore::Digest() {
  HS_ASSIGN_OR_RETURN(const uint64_t digest, DigestOf(device_, StateBuffers()));
  HS_ASSIGN_OR_RETURN(const uint64_t drift, frozen_.Drift());
  return digest + drift;
}

void ParameterStore::Corrupt() {
  const int64_t at = placements_[placements_.size() / 2].range.begin;
  const Tensor weight = masters_.Columns({at, at + 1});
  const std::array error = {0.25F};
  device_.Run(kernels::Axpby{
      .x = weight, .y = device_.UploadRow<float>(DType::kF32, error), .out = weight});
  MastersChanged();
}

void ParameterStore::Apply(const Update& update) {
  const kernels::UpdateRule rule = RuleOf(optimizer_);
  device_.Run(kernels::OptimizerUpdate{
      .rule = rule,
      .chunks = chunks_,
      .gradient = gradients_,
      .gradient_scale = static_cast<float>(update.gradient_scale),
      .learning_rate = static_cast<float>(update.learning_rate),
      .beta1 = rule == kernels::UpdateRule::kSgd ? optimizer_.momentum() : optimizer_.beta1(),
      .beta2 = optimizer_.beta2(),
      .epsilon = static_cast<float>(optimizer_.eps()),
      .step = update.step,
      .master = masters_,
      .first_moment = first_moments_,
      .second_moment = second_moments_,
      .weights = weights_.data == masters_.data ? Tensor{} : Tensor(weights_),
      .rounding_key = ChildKey(ChildKey(seed_, "rounding"), update.step),
      .peaks = weight_statistics_.Columns({1, 2})});
}

}  // namespace halfstep
