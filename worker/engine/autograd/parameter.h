#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "common/arithmetic.h"
#include "kernels/tensor.h"

namespace halfstep {

class PackedWeights;

// Initial values are drawn from a normal distribution. With no deviation they are all the mean.
struct Initializer {
  double mean = 0;
  double deviation = 0;
};

// A vector or matrix of weights. A model declares it, and the trainer gives it memory.
struct Parameter {
  std::string name;            // As Hugging Face names the tensor.
  std::vector<int64_t> shape;  // As Hugging Face stores the tensor.
  Initializer initializer;
  // A frozen parameter is not trained: it has no gradient, and a master only if it is a vector.
  bool frozen = false;

  // The copy that the optimizer updates. Empty where a sharded store keeps only its own shard.
  Tensor master;
  Tensor weights;                   // In the type that matrix products read. May alias `master`.
  Tensor gradient;                  // In the master's type.
  PackedWeights* packed = nullptr;  // Only if it is frozen.
  // Gradients are never cleared: the first write of an attempt overwrites, and the rest add.
  bool gradient_written = false;

  // Returns `weights` if they have the type `dtype` or there is no master, and otherwise `master`.
  const Tensor& In(DType dtype) const {
    return weights.dtype == dtype || !master ? weights : master;
  }

  bool is_matrix() const { return shape.size() == 2; }
  int64_t rows() const { return is_matrix() ? shape[0] : 1; }
  int64_t columns() const { return shape.back(); }
  int64_t elements() const { return rows() * columns(); }

  // Returns a matrix's rows, rounded up to a size that suits tensor cores. The extra rows are zeros
  // in the weights and spare in the gradient, so a product over an odd vocabulary may include them.
  int64_t padded_rows() const { return is_matrix() ? RoundUp(rows(), 64) : 1; }

  // Returns the elements that the parameter takes in a flat buffer, so that the next one starts on
  // a 256-byte boundary. In the weights and the masters, the padding is zeros.
  int64_t footprint() const { return RoundUp(padded_rows() * columns(), 128); }
  // Returns a [rows, columns] view of the flat `buffer`, from its element `first`.
  Tensor ViewIn(const Tensor& buffer, int64_t first) const {
    return Tensor::Dense(buffer.At(0, first), buffer.dtype, rows(), columns());
  }

  // Marks the gradient as written. Returns true if the caller must add to it, false to overwrite
  // it.
  bool BeginGradientWrite() { return std::exchange(gradient_written, true); }
};

}  // namespace halfstep
