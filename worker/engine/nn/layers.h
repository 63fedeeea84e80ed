// The modules that architectures are made of. A constructor declares the module's parameters in the
// Model under PyTorch's names, and the Model must outlive the module. Modules are cheap to copy
// into a segment's closure, and copies share their parameters.
#pragma once

#include <optional>
#include <string>

#include "worker/engine/autograd/ops.h"
#include "worker/engine/nn/model.h"

namespace halfstep::nn {

// Dropout zeroes random elements in training. A mask depends only on the module's name and the
// tokens' keys, so recomputation draws the same mask.
class Dropout {
 public:
  // Makes a dropout of `probability`. `name` seeds the mask, so each use needs a name of its own.
  Dropout(Model& model, const std::string& name, double probability)
      : name_(model.Name(name)),
        probability_(static_cast<float>(probability)),
        site_(ChildKey(0, name)) {}

  // Returns the mask for `tokens`, for a fused kernel. The mask is inactive unless `tape` trains.
  kernels::Dropout Mask(const Tape& tape, const Tokens& tokens) const;
  // Returns dropout(x), where `x` has one row for each of `tokens`.
  Variable operator()(Tape& tape, const Tokens& tokens, const Variable& x) const;

 private:
  std::string_view name_;
  float probability_;
  uint64_t site_;
};

// Linear is torch.nn.Linear or GPT-2's Conv1D, with an optional LoRA adapter.
class Linear {
 public:
  // A Shape gives a linear layer's features, its weight's layout, and whether there is a bias.
  struct Shape {
    int64_t in = 0;
    int64_t out = 0;
    ops::WeightLayout layout = ops::WeightLayout::kOutputMajor;
    bool bias = true;
  };

  // Declares the layer `name`, whose weight starts normal with a standard deviation of `init_std`.
  // The layer gets an adapter if `model.lora` targets `name`.
  Linear(Model& model, const std::string& name, const Shape& shape, double init_std);

  // Returns linear(x), plus `residual` if that is not null.
  Variable operator()(Tape& tape, const Variable& x, const Variable* residual = nullptr) const;
  // Returns residual + dropout(linear(x)), from one kernel if `mask` is inactive.
  Variable AddTo(Tape& tape, const Variable& residual, const Variable& x,
                 const kernels::Dropout& mask) const;
  // Returns the weight if the layer has nothing else, such as a bias or an adapter; otherwise null.
  Parameter* lone_weight() const {
    const bool is_lone = affine_.bias == nullptr && lora_a_.weight == nullptr &&
                         affine_.layout == ops::WeightLayout::kOutputMajor;
    return is_lone ? affine_.weight : nullptr;
  }

 private:
  ops::Affine affine_;
  ops::Affine lora_a_;  // Without an adapter, lora_a_ and lora_b_ have no weights.
  ops::Affine lora_b_;
  float lora_scale_ = 1;
};

// Returns the weights of `layers`, which were declared one after another and read the same input,
// if ops::StackedLinear can stand for them.
std::optional<ops::StackedWeights> Stacked(std::initializer_list<const Linear*> layers);

// GatedMlp is the first half of Llama's MLP: activation(gate_proj(x)) * up_proj(x).
class GatedMlp {
 public:
  // Declares the two projections of the module `name`, both of the given `shape`.
  GatedMlp(Model& model, const std::string& name, const Linear::Shape& shape,
           kernels::Nonlinearity activation, double init_std)
      : gate_proj_(model, name + ".gate_proj", shape, init_std),
        up_proj_(model, name + ".up_proj", shape, init_std),
        stacked_name_(model.Name(name + ".gate_up_proj")),
        activation_name_(model.Name(name + ".act_fn")),
        activation_(activation) {}

  Variable operator()(Tape& tape, const Variable& x) const;

 private:
  Linear gate_proj_;
  Linear up_proj_;
  std::string_view stacked_name_;
  std::string_view activation_name_;
  kernels::Nonlinearity activation_;
};

// Returns whether `target`, an entry of LoraOptions::targets, matches the name `layer` or its end.
bool IsLoraTarget(const std::string& target, const std::string& layer);

// Embedding is torch.nn.Embedding.
class Embedding {
 public:
  // Declares the table `name`, of [first_row + num_embeddings, embedding_dim]. Index 0 reads row
  // `first_row`, for tables such as BART's positions whose first rows are unused.
  Embedding(Model& model, const std::string& name, int64_t num_embeddings, int64_t embedding_dim,
            double init_std, int64_t first_row = 0)
      : name_(model.Name(name)),
        weight_(&model.Declare(name + ".weight", {first_row + num_embeddings, embedding_dim},
                               {.deviation = init_std})),
        first_row_(first_row) {}

  // Returns the table, for a head that is tied to this embedding.
  Parameter* weight() const { return weight_; }
  // Returns the table's rows at `indices`, plus `addend` if that is not null.
  Variable operator()(Tape& tape, const Tensor& indices, const Variable* addend = nullptr) const {
    return ops::Embed(tape, name_, *weight_, indices, addend, first_row_);
  }

 private:
  std::string_view name_;
  Parameter* weight_;
  int64_t first_row_;
};

// Norm is LayerNorm or RMSNorm.
class Norm {
 public:
  // kLayer subtracts the mean and has a bias; kRms does neither.
  enum class Kind : uint8_t { kLayer, kRms };

  // Declares the norm `name` over `size` features. `epsilon` is added to the variance.
  Norm(Model& model, const std::string& name, int64_t size, double epsilon,
       Kind kind = Kind::kLayer);

  // Normalises each row of `x`, into the recipe's activation type, which matrix products read.
  Variable operator()(Tape& tape, const Variable& x) const {
    return ops::Normalize(tape, x, normalizer_, tape.recipe().activations);
  }
  // Normalises each row of `x`, into the type of the recipe's residual stream.
  Variable ToResidual(Tape& tape, const Variable& x) const {
    return ops::Normalize(tape, x, normalizer_, tape.recipe().stream);
  }
  // Normalises each attention head of `x` separately. The norm must be a kRms of one head's size.
  Variable PerHead(Tape& tape, const Variable& x) const {
    return ops::NormalizeHeads(tape, x, normalizer_);
  }

 private:
  ops::Normalizer normalizer_;
};

// Casts `x` to the recipe's activation type, which matrix products read. An overflow in the cast is
// reported under `name`.
inline Variable ToActivationType(Tape& tape, std::string_view name, const Variable& x) {
  return ops::Convert(tape, name, x, tape.recipe().activations);
}

// LmHead is the linear layer that gives logits over the vocabulary, fused with the loss.
class LmHead {
 public:
  // Declares the head `name`. If `tied`, the head shares the weight of `embed_tokens`; otherwise
  // the head has a weight of the same shape. `bias` may be null.
  LmHead(Model& model, const std::string& name, const Embedding& embed_tokens, bool tied,
         double init_std, Parameter* bias = nullptr);

  // Returns the rows of `hidden` that `batch.scored` lists, or all rows if there is no such list.
  Variable Pick(Tape& tape, const Batch& batch, const Variable& hidden) const {
    return ops::Pick(tape, affine_.name, hidden, batch.scored);
  }
  // Scores the picked rows `x` against `batch.targets`, or gives their logits if there are none.
  Bundle operator()(Tape& tape, const Batch& batch, const Variable& x) const;

 private:
  ops::Affine affine_;
};

// Adds the last segment of `model` under `name`. The segment runs `norm` and then `head`.
void AddHeadSegment(Model& model, const std::string& name, const Norm& norm, const LmHead& head);

}  // namespace halfstep::nn
