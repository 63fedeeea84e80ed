#include "kernels/cpu/thread_pool.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <chrono>

#include "common/arithmetic.h"
#include "common/status.h"

namespace halfstep::cpu {
namespace {

// Long enough to bridge the gap between two kernels, and short enough that a pool which waits for
// the network or shares its cores does not hold them.
constexpr std::chrono::microseconds kSpinTime(100);

void AwaitChange(const std::atomic<int32_t>& value, int32_t old) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (value.load() == old) {
    if (std::chrono::steady_clock::now() > deadline) value.wait(old);
    hwy::Pause();
  }
}

}  // namespace

float* Scratch::Floats(int64_t count) {
  if (used_ == blocks_.size()) blocks_.emplace_back();
  Block& block = blocks_[used_++];
  if (block.count < count) {
    block.count = RoundUp(count, 16);
    block.memory.reset(static_cast<float*>(std::aligned_alloc(64, block.count * sizeof(float))));
    HS_CHECK(block.memory != nullptr);
  }
  return block.memory.get();
}

ThreadPool::ThreadPool(int threads) : scratch_(threads), queues_(threads) {
  for (int i = 1; i < threads; ++i) helpers_.emplace_back([this, i] { Help(i); });
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  ++round_;
  round_.notify_all();
}

void ThreadPool::Run(int64_t count, Task task, int64_t group) {
  task_ = &task;
  unfinished_ = static_cast<int32_t>(count);
  const int64_t groups = CeilDiv(count, group);
  const int64_t queues = std::min<int64_t>(groups, threads());
  for (int64_t i = 0; i < queues; ++i) {
    const Range share = Share(groups, queues, i);
    queues_[i].end = std::min(count, share.end * group);
    queues_[i].unclaimed.store(queues_[i].end - share.begin * group, std::memory_order_release);
  }
  if (count > 1) {
    ++round_;
    round_.notify_all();
  }
  RunUnclaimed(0);
  for (int32_t left = unfinished_; left != 0; left = unfinished_) AwaitChange(unfinished_, left);
}

float* ThreadPool::SharedFloats(int64_t count) {
  shared_.Reset();
  return shared_.Floats(count);
}

void ThreadPool::Help(int thread) {
  for (int32_t round = round_; !stopping_; round = round_) {
    RunUnclaimed(thread);
    AwaitChange(round_, round);
  }
}

void ThreadPool::RunUnclaimed(int thread) {
  Scratch& scratch = scratch_[thread];
  for (int i = 0; i < threads(); ++i) {
    Queue& queue = queues_[(thread + i) % threads()];
    int32_t finished = 0;
    for (int64_t left = queue.unclaimed; left > 0;) {
      if (!queue.unclaimed.compare_exchange_weak(left, left - 1)) continue;
      scratch.Reset();
      (*task_)(queue.end - left, scratch);
      ++finished;
      left = queue.unclaimed;
    }
    if (finished > 0 && unfinished_.fetch_sub(finished) == finished) unfinished_.notify_one();
  }
}

}  // namespace halfstep::cpu
