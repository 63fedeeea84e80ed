#include "worker/engine/nn/layers.h"

#include <algorithm>
#include <cmath>

#include "common/text.h"

namespace halfstep::nn {

kernels::Dropout Dropout::Mask(const Tape& tape, const Tokens& tokens) const {
  return {
      .probability = tape.training() ? probability_ : 0, .site = site_, .token_keys = tokens.keys};
}

Variable Dropout::operator()(Tape& tape, const Tokens& tokens, const Variable& x) const {
  const kernels::Dropout mask = Mask(tape, tokens);
  return mask.active() ? ops::DropoutAdd(tape, name_, x, mask) : x;
}

bool IsLoraTarget(const std::string& target, const std::string& layer) {
  return MatchesGlob(target, layer) || MatchesGlob("*." + target, layer);
}

Linear::Linear(Model& model, const std::string& name, const Shape& shape, double init_std) {
  const bool input_major = shape.layout == ops::WeightLayout::kInputMajor;
  affine_.name = model.Name(name);
  affine_.weight = &model.Declare(
      name + ".weight",
      input_major ? std::vector{shape.in, shape.out} : std::vector{shape.out, shape.in},
      {.deviation = init_std});
  if (shape.bias) affine_.bias = &model.Declare(name + ".bias", {shape.out}, {});
  affine_.layout = shape.layout;
  model.CountWork(shape.in * shape.out);

  const LoraOptions& lora = model.lora;
  const auto names_this = [&](const std::string& target) { return IsLoraTarget(target, name); };
  if (lora.rank == 0 || !(lora.targets.empty() || std::ranges::any_of(lora.targets, names_this)))
    return;
  // PEFT's names, and the variance that it starts from. The sum starts at zero.
  lora_a_.name = model.Name(name + ".lora_A");
  lora_a_.weight = &model.Declare(name + ".lora_A.weight", {lora.rank, shape.in},
                                  {.deviation = 1 / std::sqrt(3 * shape.in)});
  lora_b_.name = model.Name(name + ".lora_B");
  lora_b_.weight = &model.Declare(name + ".lora_B.weight", {shape.out, lora.rank}, {});
  lora_scale_ = static_cast<float>(lora.alpha / static_cast<double>(lora.rank));
  model.adapters[affine_.weight] = {lora_a_.weight, lora_b_.weight, lora_scale_, input_major};
}

Variable Linear::operator()(Tape& tape, const Variable& x, const Variable* residual) const {
  Variable y = ops::Linear(tape, x, affine_, residual);
  if (lora_a_.weight == nullptr) return y;
  const Variable low_rank =
      ops::Convert(tape, lora_a_.name, ops::Linear(tape, x, lora_a_), x.value.dtype, lora_scale_);
  return ops::Linear(tape, low_rank, lora_b_, &y);
}

Variable Linear::AddTo(Tape& tape, const Variable& residual, const Variable& x,
                       const kernels::Dropout& mask) const {
  if (!mask.active()) return (*this)(tape, x, &residual);
  return ops::DropoutAdd(tape, affine_.name, (*this)(tape, x), mask, &residual);
}

std::optional<ops::StackedWeights> Stacked(std::initializer_list<const Linear*> layers) {
  ops::StackedWeights weights{};
  std::ranges::transform(layers, weights.begin(), &Linear::lone_weight);
  if (!std::ranges::all_of(layers, &Linear::lone_weight) || !ops::CanStack(weights))
    return std::nullopt;
  return weights;
}

Variable GatedMlp::operator()(Tape& tape, const Variable& x) const {
  if (const std::optional<ops::StackedWeights> weights = Stacked({&gate_proj_, &up_proj_}))
    return ops::ActivateHalves(tape, activation_name_,
                               ops::StackedLinear(tape, stacked_name_, x, *weights), activation_);
  const Variable up = up_proj_(tape, x);
  return ops::Activate(tape, activation_name_, gate_proj_(tape, x), activation_, &up);
}

Norm::Norm(Model& model, const std::string& name, int64_t size, double epsilon, Kind kind)
    : normalizer_{.name = model.Name(name),
                  .weight = &model.Declare(name + ".weight", {size}, {.mean = 1}),
                  .bias = kind == Kind::kRms ? nullptr : &model.Declare(name + ".bias", {size}, {}),
                  .epsilon = static_cast<float>(epsilon)} {}

LmHead::LmHead(Model& model, const std::string& name, const Embedding& embed_tokens, bool tied,
               double init_std, Parameter* bias)
    : affine_{.name = model.Name(name),
              .weight = tied ? embed_tokens.weight()
                             : &model.Declare(name + ".weight", embed_tokens.weight()->shape,
                                              {.deviation = init_std}),
              .bias = bias} {
  model.CountWork(embed_tokens.weight()->elements());
  model.by_token = {embed_tokens.weight()};
  if (!tied) model.by_token.push_back(affine_.weight);
  if (bias != nullptr) model.by_token.push_back(bias);
  if (!tied) return;
  model.Reuse(embed_tokens.weight());
  model.layout.aliases[embed_tokens.weight()->name].push_back(name + ".weight");
}

Bundle LmHead::operator()(Tape& tape, const Batch& batch, const Variable& x) const {
  if (!batch.targets) return {.hidden = x, .scores = ops::Logits(tape, x, affine_)};
  return {.hidden = x,
          .scores = ops::LinearCrossEntropy(tape, x, affine_, batch.targets, batch.loss_weight,
                                            batch.label_smoothing)};
}

void AddHeadSegment(Model& model, const std::string& name, const Norm& norm, const LmHead& head) {
  model.AddSegment(name, [=](Tape& tape, const Batch& batch, const Bundle& in) {
    return head(tape, batch, norm(tape, head.Pick(tape, batch, in.hidden)));
  });
}

}  // namespace halfstep::nn
