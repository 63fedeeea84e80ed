#include "worker/collectives/rendezvous.h"

namespace halfstep {

void Rendezvous::Set(const std::string& key, const std::string& value) {
  Deliver(key, value);
  store_->publish(prefix_ + key, value);
}

void Rendezvous::Deliver(const std::string& key, const std::string& value) {
  const std::lock_guard lock(store_->mutex);
  store_->values[prefix_ + key] = value;
  store_->changed.notify_all();
}

StatusOr<std::string> Rendezvous::Get(const std::string& key) {
  const auto waiting = Waiting();
  std::unique_lock lock(store_->mutex);
  store_->changed.wait(lock,
                       [&] { return store_->cancelled || store_->values.contains(prefix_ + key); });
  if (store_->cancelled) return absl::UnavailableError("the generation ended while it was forming");
  return store_->values.at(prefix_ + key);
}

void Rendezvous::Cancel() {
  const std::lock_guard lock(store_->mutex);
  store_->cancelled = true;
  store_->changed.notify_all();
}

}  // namespace halfstep
