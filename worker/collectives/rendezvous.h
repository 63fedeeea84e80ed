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
  using Publisher = std::function<void(const std::string& key, const std::string& value)>;

  explicit Rendezvous(Publisher publish) : store_(std::make_shared<Store>(std::move(publish))) {}
  // The same store, for a group within the generation whose keys are its own.
  Rendezvous(const Rendezvous& whole, const std::string& group)
      : store_(whole.store_), prefix_(whole.prefix_ + group + "/") {}

  void Set(const std::string& key, const std::string& value);
  // Takes in what another member has set.
  void Deliver(const std::string& key, const std::string& value);

  // Waits for the key. There is no time limit, since a peer may be loading a large model; if that
  // peer dies, the coordinator ends the generation.
  StatusOr<std::string> Get(const std::string& key);
  // Ends every wait, now and later, with kUnavailable.
  void Cancel();
  // Whether the generation is over.
  bool cancelled() const { return store_->cancelled; }

  // Whether this member is waiting for others: in Get, or while the result of Waiting lives.
  bool waiting() const { return store_->waiters > 0; }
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
