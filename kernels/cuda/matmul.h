#pragma once

#include <array>
#include <map>
#include <memory>

#include "kernels/cuda/stream.h"
#include "kernels/kernels.h"

struct cublasLtContext;

namespace halfstep::cuda {

// Matrix products through cuBLASLt. Errors go to the stream.
class Multiplier {
 public:
  explicit Multiplier(Stream& stream);
  ~Multiplier();

  // Returns whether FP32 products may round their inputs to TF32's ten bits, and so use tensor
  // cores.
  bool allows_tf32() const { return tf32_; }
  void AllowTf32(bool allow) { tf32_ = allow; }

  // Launches the product `args`. Returns false, and does nothing, if cuBLASLt has no algorithm for
  // it; the next call asks again. A shortage of memory is an error on the stream instead.
  bool TryRun(const kernels::Matmul& args);

 private:
  struct Plan;
  using Key = std::array<int64_t, 17>;

  std::unique_ptr<Plan> MakePlan(const kernels::Matmul& args);
  Key KeyOf(const kernels::Matmul& args) const;
  // Drops the algorithms that cuBLASLt refuses. Returns whether one has run.
  bool Execute(Plan& plan, const kernels::Matmul& args);

  Stream& stream_;
  cublasLtContext* handle_ = nullptr;
  void* workspace_ = nullptr;
  bool tf32_ = false;
  std::map<Key, std::unique_ptr<Plan>> plans_;
};

}  // namespace halfstep::cuda
