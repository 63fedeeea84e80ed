// The parts that architectures are made of. Each declares its parameters under PyTorch's names, and
// is cheap to copy into a segment's closure.
#pragma once

#include <string>

#include "worker/engine/autograd/ops.h"
#include "worker/engine/nn/model.h"

namespace halfstep::nn {

class Dropout {
 public:
  // The name keys the mask, so each place in a model needs its own.
  Dropout(Model& model, const std::string& name, double probability)
      : name_(model.Name(name)),
        probability_(static_cast<float>(probability)),
        site_(ChildKey(0, name)) {}

  // Inactive outside training.
  kernels::Dropout Mask(const Tape& tape, const Tokens& tokens) const;
  Variable operator()(Tape& tape, const Tokens& tokens, const Variable& x) const;

 private:
  std::string_view name_;
  float probability_;
  uint64_t site_;
};

class Linear {
 public:
  struct Shape {
    int64_t in = 0;
    int64_t out = 0;
    ops::WeightLayout layout = ops::WeightLayout::kOutputMajor;
    bool bias = true;
  };

  // With an adapter, if the model's LoRA options name it.
  Linear(Model& model, const std::string& name, const Shape& shape, double deviation);

  Variable operator()(Tape& tape, const Variable& x, const Variable* residual = nullptr) const;
  // residual + dropout(this(x)), in one kernel if the mask is inactive.
  Variable AddTo(Tape& tape, const Variable& residual, const Variable& x,
                 const kernels::Dropout& mask) const;

 private:
  ops::Affine affine_;
  ops::Affine down_;  // These two have no weights unless there is an adapter.
  ops::Affine up_;
  float scale_ = 1;
};

// Whether one of LoraOptions' targets names a layer.
bool IsLoraTarget(const std::string& target, const std::string& layer);

class Embedding {
 public:
  // Index 0 is at `first_row` of the table.
  Embedding(Model& model, const std::string& name, int64_t entries, int64_t width, double deviation,
            int64_t first_row = 0)
      : name_(model.Name(name)),
        table_(&model.Declare(name + ".weight", {first_row + entries, width},
                              {.deviation = deviation})),
        first_row_(first_row) {}

  Parameter* table() const { return table_; }
  Variable operator()(Tape& tape, const Tensor& indices, const Variable* addend = nullptr) const {
    return ops::Embed(tape, name_, *table_, indices, addend, first_row_);
  }

 private:
  std::string_view name_;
  Parameter* table_;
  int64_t first_row_;
};

class Norm {
 public:
  enum class Kind : uint8_t { kLayer, kRms };

  Norm(Model& model, const std::string& name, int64_t width, double epsilon,
       Kind kind = Kind::kLayer);

  // In the type that matrix products read.
  Variable operator()(Tape& tape, const Variable& x) const {
    return ops::Normalize(tape, x, normalizer_, tape.recipe().activations);
  }
  // For a result that is the residual stream.
  Variable Stream(Tape& tape, const Variable& x) const {
    return ops::Normalize(tape, x, normalizer_, tape.recipe().stream);
  }

 private:
  ops::Normalizer normalizer_;
};

// `x` in the type that matrix products read.
inline Variable Narrow(Tape& tape, std::string_view name, const Variable& x) {
  return ops::Convert(tape, name, x, tape.recipe().activations);
}

// The layer that gives logits.
class Head {
 public:
  // With the embedding's table if it is `tied`, and otherwise one of that shape.
  Head(Model& model, const std::string& name, const Embedding& words, bool tied, double deviation,
       Parameter* bias = nullptr);

  // The rows of the last hidden state that have targets.
  Variable Pick(Tape& tape, const Batch& batch, const Variable& hidden) const {
    return ops::Pick(tape, affine_.name, hidden, batch.scored);
  }
  // The model's output, from those rows.
  Bundle operator()(Tape& tape, const Batch& batch, const Variable& x) const;

 private:
  ops::Affine affine_;
};

// Adds the last segment of a model that ends in a norm and a head.
void AddHeadSegment(Model& model, const std::string& name, const Norm& norm, const Head& head);

}  // namespace halfstep::nn
