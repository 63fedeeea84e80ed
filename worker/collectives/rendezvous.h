#pragma once

#include <absl/cleanup/cleanup.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "common/status.h"

namespace halfstep {

// The key-value store through which one generation's members find each other. Each member has a
// copy, and the coordinator relays what is set in one to the others. Any thread may call, and
// copies are one store.
class Rendezvous {
 public:
  // A callback that sends a key and its value to the other members.
  using Publisher = std::function<void(const std::string& key, const std::string& value)>;

  explicit Rendezvous(Publisher publish) : store_(std::make_shared<Store>(std::move(publish))) {}
  // Shares the store of `whole`, but keeps the keys of `group` apart under a prefix.
  Rendezvous(const Rendezvous& whole, const std::string& group)
      : store_(whole.store_), prefix_(whole.prefix_ + group + "/") {}

  // Stores `value` under `key` here, and publishes it to the other members.
  void Set(const std::string& key, const std::string& value);
  // Stores the `value` that another member has set for `key`, and wakes any Get.
  void Deliver(const std::string& key, const std::string& value);

  // Waits for `key`, and returns its value. There is no time limit, since a peer may be loading a
  // large model; if that peer dies, the coordinator ends the generation.
  StatusOr<std::string> Get(const std::string& key);
  // Ends every wait, now and later, with kUnavailable.
  void Cancel();
  // Returns whether Cancel has been called, which means that the generation is over.
  bool cancelled() const { return store_->cancelled; }

  // Returns whether this member is waiting for others: in Get, or while a result of Waiting lives.
  bool waiting() const { return store_->waiters > 0; }
  // Returns a guard that keeps waiting() true for as long as it lives.
  auto Waiting() const {
    ++store_->waiters;
    return absl::Cleanup([this] { --store_->waiters; });
  }

 private:
  struct Store {
    explicit Store(Publisher publisher) : publish(std::move(publisher)) {}

    const Publisher publish;
    std::mutex mutex;
    std::condition_variable changed;
    std::map<std::string, std::string> values;
    std::atomic<bool> cancelled = false;
    std::atomic<int> waiters = 0;
  };

  const std::shared_ptr<Store> store_;
  const std::string prefix_;
};

}  // namespace halfstep
