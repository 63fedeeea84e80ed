#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "common/arithmetic.h"
#include "kernels/tensor.h"

namespace halfstep {

// Initial values are drawn from a normal distribution. With no deviation they are all the mean.
struct Initializer {
  double mean = 0;
  double deviation = 0;
};

// A vector or matrix of weights. A model declares it, and the trainer gives it memory.
struct Parameter {
  std::string name;            // Hugging Face's.
  std::vector<int64_t> shape;  // Likewise.
  Initializer initializer;
  // It is not trained. It has no gradient, and a master only if it is a vector.
  bool frozen = false;

  Tensor master;
  Tensor weights;   // In the type that matrix products read. It may be the master.
  Tensor gradient;  // In the master's type.
  // Gradients are never cleared: the first write of an attempt overwrites, and the rest add.
  bool gradient_written = false;

  // The copy of this type, if it has one.
  const Tensor& In(DType dtype) const {
    return weights.dtype == dtype || !master ? weights : master;
  }

  bool is_matrix() const { return shape.size() == 2; }
  int64_t rows() const { return is_matrix() ? shape[0] : 1; }
  int64_t columns() const { return shape.back(); }
  int64_t elements() const { return rows() * columns(); }

  // A matrix's weights are followed by rows of zeros, and its gradient by spare ones, up to this
  // many. A product over an odd vocabulary may take them in, and so keep to sizes that tensor cores
  // like.
  int64_t padded_rows() const { return is_matrix() ? RoundUp(rows(), 64) : 1; }

  // The elements that it takes in a flat buffer, so that the next starts on a 256-byte boundary.
  // In the weights and the masters, those past its end are zeros.
  int64_t footprint() const { return RoundUp(padded_rows() * columns(), 128); }
  Tensor ViewIn(const Tensor& buffer, int64_t first) const {
    return Tensor::Dense(buffer.At(0, first), buffer.dtype, rows(), columns());
  }

  // For an op that is about to write the gradient: whether it must add to what is there.
  bool BeginGradientWrite() { return std::exchange(gradient_written, true); }
};

}  // namespace halfstep
