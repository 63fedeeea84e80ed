// The differentiable operations. Each runs its kernels now, and records its derivative on the tape.
// Rows are tokens. Tensor arguments must stay valid until the backward pass has run. A `name`
// is what faults in the result are reported under, as for Tape::NewVariable.
#pragma once

#include "worker/engine/autograd/parameter.h"
#include "worker/engine/autograd/tape.h"

namespace halfstep::ops {

// The order of a weight matrix's two dimensions.
enum class WeightLayout : uint8_t {
  kInputMajor,   // [in, out], as GPT-2's Conv1D.
  kOutputMajor,  // [out, in], as nn.Linear and embedding tables.
};

// The parameters of the map x -> x W + b, which the model owns.
struct Affine {
  std::string_view name;
  Parameter* weight = nullptr;
  Parameter* bias = nullptr;  // Optional.
  WeightLayout layout = WeightLayout::kOutputMajor;
};

// Returns table[first_row + indices] + addend, in the type of the recipe's residual stream.
Variable Embed(Tape& tape, std::string_view name, Parameter& table, const Tensor& indices,
               const Variable* addend = nullptr, int64_t first_row = 0);

// Returns x[rows], where `rows` are distinct; or `x` itself if `rows` is left out.
Variable Pick(Tape& tape, std::string_view name, const Variable& x, const Tensor& rows);

// Returns factor * x as `dtype`; or `x` itself if that changes nothing.
Variable Convert(Tape& tape, std::string_view name, const Variable& x, DType dtype,
                 float factor = 1);

// Returns affine(x) + residual, in the type of `residual` if there is one.
Variable Linear(Tape& tape, const Variable& x, const Affine& affine,
                const Variable* residual = nullptr);

// Two or three output-major matrices that were declared one after another, in that order. Unused
// places are null.
using StackedWeights = std::array<Parameter*, 3>;

// Returns whether the `weights` lie end to end in memory, and are all trained or all frozen.
bool CanStack(const StackedWeights& weights);

// Returns the products of `x` with all the `weights` side by side, from one matrix product. The
// last weight's columns come first.
Variable StackedLinear(Tape& tape, std::string_view name, const Variable& x,
                       const StackedWeights& weights);

// The parameters of a LayerNorm or an RMSNorm, which the model owns.
struct Normalizer {
  std::string_view name;
  Parameter* weight = nullptr;
  Parameter* bias = nullptr;  // Null selects RMS normalisation.
  float epsilon = 0;
};

// Returns each row of `x` normalised by `normalizer`, as `dtype`.
Variable Normalize(Tape& tape, const Variable& x, const Normalizer& normalizer, DType dtype);

// Applies RMS normalisation to each attention head of each row of `x`, and keeps the type of `x`.
// All heads share the weight of `normalizer`, which is as long as one head and has no bias.
Variable NormalizeHeads(Tape& tape, const Variable& x, const Normalizer& normalizer);

// Returns function(x), times `factor` element by element if there is one, as in a gated MLP.
Variable Activate(Tape& tape, std::string_view name, const Variable& x,
                  kernels::Nonlinearity function, const Variable* factor = nullptr);

// Returns the first half of the columns of `x`, times function(the second half). Nothing else may
// use `x`.
Variable ActivateHalves(Tape& tape, std::string_view name, const Variable& x,
                        kernels::Nonlinearity function);

// Returns dropout(x) + residual, in the type of `residual` if there is one.
Variable DropoutAdd(Tape& tape, std::string_view name, const Variable& x,
                    const kernels::Dropout& dropout, const Variable* residual = nullptr);

// Returns affine(x), in FP32 and with no gradient. Logits are never rounded to 16 bits, since they
// may share a large offset: Pythia's are near 1,000, where FP16 has steps of 0.5.
Array Logits(Tape& tape, const Variable& x, const Affine& affine);

// Scores Logits(x) against `targets`, and returns kernels::CrossEntropy's [rows, 2] results. Only a
// few rows' logits exist at a time, so in training the op differentiates at once: it starts the
// backward pass with the gradient of `loss_weight` times the summed loss.
Array LinearCrossEntropy(Tape& tape, const Variable& x, const Affine& affine, const Tensor& targets,
                         float loss_weight, float smoothing);

}  // namespace halfstep::ops
