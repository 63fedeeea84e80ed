// The halves of a block that normalises after each residual sum, as the first Transformer did.
#pragma once

#include <string>

#include "worker/engine/nn/attention.h"

namespace halfstep::nn {

// PostNormAttention computes norm(x + dropout(o_proj(attention(x)))).
struct PostNormAttention {
  std::string_view name;  // An overflow in the cast of the input is reported under `name`.
  Attention attention;
  Linear o_proj;
  Dropout dropout;
  Norm norm;

  // Runs the half block with self-attention on `x`, which has one row for each of `tokens`.
  Variable SelfAttend(Tape& tape, const Batch& batch, const Tokens& tokens,
                      const Variable& x) const {
    return AddAndNorm(tape, tokens, x,
                      attention.SelfAttend(tape, batch, tokens, ToActivationType(tape, name, x)));
  }
  // Runs the half block with cross-attention from `x` to the encoder's output `memory`.
  Variable CrossAttend(Tape& tape, const Batch& batch, const Variable& x,
                       const Variable& memory) const {
    return AddAndNorm(tape, batch.tokens, x,
                      attention.CrossAttend(tape, batch, ToActivationType(tape, name, x), memory));
  }
  // Returns norm(x + dropout(o_proj(attended))).
  Variable AddAndNorm(Tape& tape, const Tokens& tokens, const Variable& x,
                      const Variable& attended) const {
    return norm.ToResidual(tape, o_proj.AddTo(tape, x, attended, dropout.Mask(tape, tokens)));
  }
};

// PostNormMlp computes norm(x + dropout(down_proj(activation_dropout(activation(up_proj(x)))))).
struct PostNormMlp {
  std::string_view name;  // The name of the activation function's module.
  Linear up_proj;
  kernels::Nonlinearity activation;
  Dropout activation_dropout;
  Linear down_proj;
  Dropout dropout;
  Norm norm;

  // Runs the half block on `x`, which has one row for each of `tokens`.
  Variable operator()(Tape& tape, const Tokens& tokens, const Variable& x) const {
    const Variable intermediate =
        ops::Activate(tape, name, up_proj(tape, ToActivationType(tape, name, x)), activation);
    return norm.ToResidual(tape,
                           down_proj.AddTo(tape, x, activation_dropout(tape, tokens, intermediate),
                                           dropout.Mask(tape, tokens)));
  }
};

}  // namespace halfstep::nn
