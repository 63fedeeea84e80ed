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

// A back end, with pooled memory and checked arguments. For one thread; it must outlive its arrays.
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
  const Status& status() const { return status_; }
  int64_t held_bytes() const { return pool_.held_bytes(); }
  int64_t limit_bytes() const { return pool_.limit_bytes(); }
  void set_limit_bytes(int64_t bytes) { pool_.set_limit_bytes(bytes); }
  // In all the matrix products and attention that it has run.
  double operations() const { return operations_; }
  // Takes back what has been counted since operations() was `earlier`, as for a recomputation.
  void UncountOperations(double earlier) { operations_ = earlier; }
  // Counts its kernels and copies, which shows that it is not stuck. Any thread may read it.
  int64_t activity() const { return activity_.load(std::memory_order_relaxed); }
  // For work that the host does on its behalf.
  void NoteActivity() { activity_.store(activity() + 1, std::memory_order_relaxed); }

  // It is told of every kernel from now on. Null for none.
  void set_clock(KernelClock* clock) { clock_ = clock; }

  // Uninitialised and dense.
  Array Allocate(DType dtype, int64_t rows, int64_t columns);
  // Uninitialised, with each row aligned to 16 bytes, as vector loads and tensor cores want.
  Array AllocatePadded(DType dtype, int64_t rows, int64_t columns);

  // Behaves as after an allocation that failed with this error.
  void FailAllocation(const Status& why) { status_.Update(why); }
  // Forgets a failed allocation, and frees the memory that no array holds.
  void Reset();
  // Only frees it.
  void Trim() { pool_.Trim(); }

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

  // These take dense tensors, and host memory of the same size.
  void Zero(const Tensor& tensor);
  void Upload(std::span<const std::byte> from, const Tensor& to);
  // Waits for all earlier work.
  Status Download(const Tensor& from, std::span<std::byte> to);

  // Waits for all earlier work, and returns its first error.
  Status Synchronize();

  // A one-row array that holds `values`.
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
