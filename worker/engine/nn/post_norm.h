// The halves of a block that normalises after each residual sum, as the first Transformer did.
#pragma once

#include <string>

#include "worker/engine/nn/attention.h"

namespace halfstep::nn {

// x -> norm(x + dropout(out(attention(x))))
struct PostNormAttention {
  std::string_view name;
  Attention attention;
  Linear out;
  Dropout dropout;
  Norm norm;

  Variable Within(Tape& tape, const Batch& batch, const Tokens& tokens, const Variable& x) const {
    return Finish(tape, tokens, x, attention.Within(tape, batch, tokens, Narrow(tape, name, x)));
  }
  Variable Across(Tape& tape, const Batch& batch, const Variable& x, const Variable& memory) const {
    return Finish(tape, batch.tokens, x,
                  attention.Across(tape, batch, Narrow(tape, name, x), memory));
  }
  Variable Finish(Tape& tape, const Tokens& tokens, const Variable& x, const Variable& seen) const {
    return norm.Stream(tape, out.AddTo(tape, x, seen, dropout.Mask(tape, tokens)));
  }
};

// x -> norm(x + dropout(down(inner_dropout(function(up(x))))))
struct PostNormFeedForward {
  std::string_view name;  // Of the function.
  Linear up;
  kernels::Nonlinearity function;
  Dropout inner_dropout;
  Linear down;
  Dropout dropout;
  Norm norm;

  Variable operator()(Tape& tape, const Tokens& tokens, const Variable& x) const {
    const Variable inner = ops::Activate(tape, name, up(tape, Narrow(tape, name, x)), function);
    return norm.Stream(
        tape, down.AddTo(tape, x, inner_dropout(tape, tokens, inner), dropout.Mask(tape, tokens)));
  }
};

}  // namespace halfstep::nn
