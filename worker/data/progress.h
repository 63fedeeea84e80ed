#pragma once

#include <atomic>
#include <mutex>
#include <string>

namespace halfstep {

// How far the loading of a job has come, for another thread to report.
class LoadProgress {
 public:
  // Shows that the work is not stuck.
  void Tick() { ++activity_; }
  // Returns how often Tick has been called.
  int64_t activity() const { return activity_; }

  // Sets the `note` that tells people what is being loaded.
  void Say(std::string note) {
    const std::lock_guard lock(mutex_);
    note_ = std::move(note);
  }
  // Returns the latest note given to Say.
  std::string note() const {
    const std::lock_guard lock(mutex_);
    return note_;
  }

 private:
  std::atomic<int64_t> activity_ = 0;
  mutable std::mutex mutex_;
  std::string note_;
};

}  // namespace halfstep
