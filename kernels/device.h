#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <utility>

#include "kernels/backend.h"
#include "kernels/kernel_clock.h"
#include "kernels/memory_pool.h"
#include "kernels/operations.h"
#include "kernels/shapes.h"

namespace halfstep {

// A tensor that shares the ownership of its memory.
struct Array : Tensor {
  std::shared_ptr<std::byte> memory;
};

// A back end, with pooled memory and checked arguments. For one thread. Must outlive its arrays.
//
// A failed allocation is sticky: the array comes back without memory, later calls do nothing, and
// Download reports the error. Model code therefore has no error paths, and a worker that runs out
// of memory still reaches every collective that its peers are waiting in.
class Device {
 public:
  explicit Device(std::unique_ptr<Backend> backend)
      : backend_(std::move(backend)), pool_(*backend_) {}

  Backend& backend() { return *backend_; }
  const Backend::Traits& traits() const { return backend_->traits(); }
  // Returns the first failed allocation since Reset, or OK.
  const Status& status() const { return status_; }
  // Returns the memory that the pool holds, in use or idle.
  int64_t held_bytes() const { return pool_.held_bytes(); }
  // Returns the most memory that the pool may hold.
  int64_t limit_bytes() const { return pool_.limit_bytes(); }
  void set_limit_bytes(int64_t bytes) { pool_.set_limit_bytes(bytes); }
  // Returns the floating-point operations in all matrix products and attention so far.
  double operations() const { return operations_; }
  // Takes back what has been counted since operations() was `earlier`, as for a recomputation.
  void UncountOperations(double earlier) { operations_ = earlier; }
  // Returns a count of kernels and copies, which shows that the device is not stuck. Any thread may
  // call.
  int64_t activity() const { return activity_.load(std::memory_order_relaxed); }
  // Adds one to activity(), for work that the host does on the device's behalf.
  void NoteActivity() { activity_.store(activity() + 1, std::memory_order_relaxed); }

  // Has `clock`, which the caller owns, time every kernel from now on. Null turns timing off.
  void set_clock(KernelClock* clock) { clock_ = clock; }

  // Returns an uninitialised dense array; on failure, one without memory, and status() is set.
  Array Allocate(DType dtype, int64_t rows, int64_t columns);
  // Returns an uninitialised array whose rows are aligned to 16 bytes, for vector loads and tensor
  // cores.
  Array AllocatePadded(DType dtype, int64_t rows, int64_t columns);

  // Makes the device behave as after an allocation that failed with `why`. OK changes nothing.
  void FailAllocation(const Status& why) { status_.Update(why); }
  // Forgets a failed allocation, and frees the memory that no array holds.
  void Reset();
  // Frees the memory that no array holds, and leaves status() as it is.
  void Trim() { pool_.Trim(); }

  // Checks the shapes of `kernel`, a struct from kernels.h, and starts it unless status() is an
  // error.
  template <typename Kernel>
  void Run(const Kernel& kernel) {
    if (!status_.ok()) return;
    kernels::CheckShapes(kernel);
    const double operations = kernels::CountOperations(kernel);
    operations_ += operations;
    NoteActivity();
    if (clock_ != nullptr) clock_->Begin(typeid(Kernel), operations);
    backend_->Run(kernel);
    if (clock_ != nullptr) clock_->End();
  }

  // Sets the dense `tensor` to zero.
  void Zero(const Tensor& tensor);
  // Copies `from` to the dense tensor `to`, which has the same size in bytes.
  void Upload(std::span<const std::byte> from, const Tensor& to);
  // Waits for all earlier work, and copies the dense tensor `from` to `to`, of the same size.
  Status Download(const Tensor& from, std::span<std::byte> to);

  // Waits for all earlier work, and returns its first error.
  Status Synchronize();

  // Returns a one-row array of `dtype` that holds the bytes of `values`.
  template <typename T>
  Array UploadRow(DType dtype, std::span<const T> values) {
    Array array = Allocate(dtype, 1, static_cast<int64_t>(values.size_bytes()) / SizeOf(dtype));
    Upload(std::as_bytes(values), array);
    return array;
  }

 private:
  std::unique_ptr<Backend> backend_;
  MemoryPool pool_;
  Status status_;
  KernelClock* clock_ = nullptr;
  double operations_ = 0;
  std::atomic<int64_t> activity_ = 0;
};

}  // namespace halfstep
