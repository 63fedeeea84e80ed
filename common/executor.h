#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

namespace halfstep {

// A thread that runs closures in the order that they were posted. Any thread may post.
class Executor {
 public:
  Executor();
  // Runs the closures that are still queued, and then joins the thread.
  ~Executor();

  // Queues `work` and returns at once.
  void Post(std::function<void()> work);

  // Queues `work` and waits for its result. Calling this on the executor's own thread deadlocks.
  template <typename Work>
  auto Call(Work work) {
    auto task = std::make_shared<std::packaged_task<decltype(work())()>>(std::move(work));
    auto result = task->get_future();
    Post([task] { (*task)(); });
    return result.get();
  }

 private:
  void Loop();

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> queue_;
  bool stopping_ = false;
  std::jthread thread_;
};

}  // namespace halfstep
