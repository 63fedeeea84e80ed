#include "worker/comm/rendezvous.h"

namespace halfstep {

void Rendezvous::Set(const std::string& key, const std::string& value) {
  Deliver(key, value);
  publish_(key, value);
}

void Rendezvous::Deliver(const std::string& key, const std::string& value) {
  const std::lock_guard lock(mutex_);
  values_[key] = value;
  changed_.notify_all();
}

StatusOr<std::string> Rendezvous::Get(const std::string& key) {
  const auto waiting = Waiting();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return cancelled_ || values_.contains(key); });
  if (cancelled_) return absl::UnavailableError("the generation ended while it was forming");
  return values_.at(key);
}

void Rendezvous::Cancel() {
  const std::lock_guard lock(mutex_);
  cancelled_ = true;
  changed_.notify_all();
}

}  // namespace halfstep
