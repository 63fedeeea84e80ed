#pragma once

#include <absl/cleanup/cleanup.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "common/status.h"

namespace halfstep {

// The key-value store through which one generation's members find each other. Each member has a
// copy, and the coordinator relays what is set in one to the others. Any thread may call.
class Rendezvous {
 public:
  using Publisher = std::function<void(const std::string& key, const std::string& value)>;

  explicit Rendezvous(Publisher publish) : publish_(std::move(publish)) {}

  void Set(const std::string& key, const std::string& value);
  // Takes in what another member has set.
  void Deliver(const std::string& key, const std::string& value);

  // Waits for the key. There is no time limit, since a peer may be loading a large model; if that
  // peer dies, the coordinator ends the generation.
  StatusOr<std::string> Get(const std::string& key);
  // Ends every wait, now and later, with kUnavailable.
  void Cancel();
  // Whether the generation is over.
  bool cancelled() const { return cancelled_; }

  // Whether this member is waiting for others: in Get, or while the result of Waiting lives.
  bool waiting() const { return waiters_ > 0; }
  auto Waiting() const {
    ++waiters_;
    return absl::Cleanup([this] { --waiters_; });
  }

 private:
  const Publisher publish_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, std::string> values_;
  std::atomic<bool> cancelled_ = false;
  mutable std::atomic<int> waiters_ = 0;
};

}  // namespace halfstep
