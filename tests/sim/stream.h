#pragma once

#include <memory>

#include "tests/sim/world.h"

namespace halfstep::sim {

// One direction of a worker's stream. It keeps messages in order, but for repeats, which come late.
template <typename Message>
class Pipe : public std::enable_shared_from_this<Pipe<Message>> {
 public:
  explicit Pipe(World& world) : world_(world) {}

  void Send(const Message& message) {
    const auto deliver = [message](Pipe& pipe) { pipe.on_message(message); };
    Schedule(Next(), deliver);
    if (world_.stormy && world_.Chance(4)) Schedule(last_ + world_.UpTo(absl::Seconds(1)), deliver);
  }
  // After what was sent. The far end hears of it once.
  void Close(const Status& status) {
    Schedule(Next(), [status](Pipe& pipe) { pipe.End(status); });
  }
  // At once, and whatever is on its way is lost.
  void End(const Status& status) {
    if (!std::exchange(ended_, true)) on_end(status);
  }
  // The far end stops listening.
  void Abandon() { ended_ = true; }

  std::function<void(const Message&)> on_message;
  std::function<void(const Status&)> on_end;
  bool cut = false;  // Nothing gets through, and nobody is told.

 private:
  absl::Time Next() { return last_ = std::max(last_, world_.now() + world_.Latency()); }
  void Schedule(absl::Time time, std::function<void(Pipe&)> event) {
    world_.At(time, [self = this->shared_from_this(), event = std::move(event)] {
      if (!self->ended_ && !self->cut) event(*self);
    });
  }

  World& world_;
  absl::Time last_ = absl::InfinitePast();
  bool ended_ = false;
};

struct Stream {
  std::shared_ptr<Pipe<worker::v1::ConnectRequest>> up;
  std::shared_ptr<Pipe<worker::v1::ConnectResponse>> down;
};

}  // namespace halfstep::sim
