#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <string>

namespace halfstep::cuda {

// The compute stream of one GPU, which remembers the first error until that is taken, and launches
// nothing meanwhile. For one thread at a time.
//
// Kernels include this, so it keeps to CUDA's and the standard library's types.
class Stream {
 public:
  // A CUDA error, with a message for people.
  struct Failure {
    cudaError_t code = cudaSuccess;
    std::string message;
  };

  // The launch configuration of a kernel.
  struct Grid {
    dim3 blocks;
    dim3 threads;
    size_t shared_bytes = 0;
  };

  // Creates a stream on GPU `ordinal`, whose `capability` is 90 for sm_90. Check ok() afterwards.
  Stream(int ordinal, int capability);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  int ordinal() const { return ordinal_; }
  int capability() const { return capability_; }
  cudaStream_t handle() const { return handle_; }

  // Makes this GPU the calling thread's current one.
  void Bind();

  bool ok() const { return failure_.code == cudaSuccess; }
  // Returns whether `result` is a success, and otherwise records it as a failure of `call`.
  bool Check(cudaError_t result, const char* call);
  // Records an error, unless an earlier one is still held.
  void Fail(cudaError_t code, std::string message);
  // Returns the recorded error, and clears it unless the stream is poisoned.
  Failure TakeFailure();
  // Returns whether an error has left the context unusable, which only a new process cures.
  bool poisoned() const { return poisoned_; }
  // Makes any recorded error permanent. Call after work that cannot be done again.
  void PoisonIfFailed() { poisoned_ = !ok(); }

  // Whether taking `bytes` more would leave less free memory than CUDA, cuBLASLt and NCCL need for
  // what they load at first use. When they run out, their error codes often do not say so.
  bool ShortOfMemory(int64_t bytes = 0);

  // Launches `kernel` on `grid` with its one struct of `arguments`, unless an error is held.
  template <typename Arguments>
  void Launch(void (*kernel)(Arguments), const Grid& grid, const Arguments& arguments) {
    LaunchUntyped(reinterpret_cast<const void*>(kernel), grid, &arguments);
  }

  // Returns device memory for `floats` floats, valid until the next call of Scratch; null on
  // failure.
  float* Scratch(int64_t floats);

  // Waits for the stream by polling, as NCCL asks of a stream whose work may have to be aborted.
  void Await();

 private:
  void LaunchUntyped(const void* kernel, const Grid& grid, const void* arguments);

  const int ordinal_;
  const int capability_;
  cudaStream_t handle_ = nullptr;
  Failure failure_;
  bool poisoned_ = false;
  void* scratch_ = nullptr;
  int64_t scratch_floats_ = 0;
};

}  // namespace halfstep::cuda
