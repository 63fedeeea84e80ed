// The arithmetic that a kernel must do, counting a multiplication and an addition as two. As is
// usual for a model's utilisation, only matrix products count, and nothing that is recomputed.
#pragma once

#include "kernels/kernels.h"

namespace halfstep::kernels {

template <typename Kernel>
double CountOperations(const Kernel& /*args*/) {
  return 0;
}

// Returns 2 m k n, the operations in a matrix product.
inline double CountOperations(const Matmul& args) {
  return 2.0 * static_cast<double>(args.a.elements() * args.out.columns);
}

// Returns the operations in attention's two products; exact for sequences of one length.
inline double CountOperations(const Attention& args) {
  const double keys =
      static_cast<double>(args.key.rows) / static_cast<double>(args.key_sequences.count());
  return 4 * static_cast<double>(args.query.elements()) * (args.causal ? (keys + 1) / 2 : keys);
}

// Returns the operations in attention's derivative: twice those of its forward pass.
inline double CountOperations(const AttentionBackward& args) {
  return 2 * CountOperations(args.forward);
}

}  // namespace halfstep::kernels
