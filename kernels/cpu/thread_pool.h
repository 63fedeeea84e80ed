#pragma once

#include <absl/functional/function_ref.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <thread>
#include <vector>

namespace halfstep::cpu {

// Working memory that is kept from one task to the next.
class alignas(64) Scratch {
 public:
  // Returns `count` uninitialised floats, aligned to a cache line and valid until Reset.
  float* Floats(int64_t count);
  // Takes back all that Floats has returned, and keeps the memory for reuse.
  void Reset() { used_ = 0; }

 private:
  struct Block {
    std::unique_ptr<float, decltype(&std::free)> memory{nullptr, &std::free};
    int64_t count = 0;
  };
  std::vector<Block> blocks_;
  size_t used_ = 0;
};

// Runs the tasks of one kernel at a time, on the calling thread and `threads - 1` helpers.
//
// Each thread has a queue of consecutive tasks, so it tends to get the same rows in one kernel as
// in the last, and finds them in its own cache. A thread whose queue is empty steals from the
// others, so the caller never waits for a helper that has yet to wake. Which thread runs a task is
// therefore left to chance: a task's result must not depend on it.
class ThreadPool {
 public:
  // One piece of a kernel. `scratch` belongs to the thread that runs the task.
  using Task = absl::FunctionRef<void(int64_t index, Scratch& scratch)>;

  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(scratch_.size()); }

  // Runs task(0) to task(count - 1), and returns when all have ended. Each run of `group` tasks
  // begins in rising order, so a task may wait for an earlier one of its run.
  void Run(int64_t count, Task task, int64_t group = 1);

  // Returns `count` floats for the tasks of one kernel to share, valid until the next call.
  float* SharedFloats(int64_t count);

 private:
  // The last `unclaimed` tasks before `end`.
  struct alignas(64) Queue {
    std::atomic<int64_t> unclaimed = 0;
    int64_t end = 0;  // Read only by a thread that holds a claim.
  };

  void Help(int thread);
  void RunUnclaimed(int thread);

  std::vector<Scratch> scratch_;
  std::vector<Queue> queues_;
  Scratch shared_;
  const Task* task_ = nullptr;  // Read only by a thread that holds a claim.
  alignas(64) std::atomic<int32_t> unfinished_ = 0;
  alignas(64) std::atomic<int32_t> round_ = 0;
  std::atomic<bool> stopping_ = false;
  std::vector<std::jthread> helpers_;
};

}  // namespace halfstep::cpu
