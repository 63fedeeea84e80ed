// Gloo can abort a wait only through its buffer, and collectives make their own. So the transport
// is wrapped, to see each buffer that is made.

#include "worker/collectives/gloo_abort.h"

#include <gloo/transport/context.h>

#include <atomic>
#include <mutex>
#include <set>
#include <stdexcept>

namespace halfstep {

using gloo::transport::UnboundBuffer;

class GlooAbort::Waits {
 public:
  void Add(UnboundBuffer* buffer) {
    const std::lock_guard lock(mutex_);
    buffers_.insert(buffer);
  }
  void Remove(UnboundBuffer* buffer) {
    const std::lock_guard lock(mutex_);
    buffers_.erase(buffer);
  }

  // A buffer remembers an abort that comes just before its wait.
  void Abort() {
    const std::lock_guard lock(mutex_);
    aborted_ = true;
    for (UnboundBuffer* buffer : buffers_) {
      buffer->abortWaitRecv();
      buffer->abortWaitSend();
    }
  }

  // A collective would go on after a wait that returned false.
  template <typename Wait>
  bool Run(const Wait& wait) const {
    if (aborted_ || !wait()) throw std::runtime_error("the generation ended");
    return true;
  }

 private:
  std::mutex mutex_;
  std::set<UnboundBuffer*> buffers_;
  std::atomic<bool> aborted_ = false;
};

class GlooAbort::Buffer final : public UnboundBuffer {
 public:
  Buffer(std::unique_ptr<UnboundBuffer> inner, std::shared_ptr<Waits> waits)
      : UnboundBuffer(inner->ptr, inner->size), inner_(std::move(inner)), waits_(std::move(waits)) {
    waits_->Add(inner_.get());
  }
  ~Buffer() override { waits_->Remove(inner_.get()); }

  bool waitRecv(int* rank, std::chrono::milliseconds timeout) override {
    return waits_->Run([&] { return inner_->waitRecv(rank, timeout); });
  }
  bool waitSend(int* rank, std::chrono::milliseconds timeout) override {
    return waits_->Run([&] { return inner_->waitSend(rank, timeout); });
  }
  void abortWaitRecv() override { inner_->abortWaitRecv(); }
  void abortWaitSend() override { inner_->abortWaitSend(); }
  void send(int rank, uint64_t slot, size_t offset, size_t bytes) override {
    inner_->send(rank, slot, offset, bytes);
  }
  void recv(int rank, uint64_t slot, size_t offset, size_t bytes) override {
    inner_->recv(rank, slot, offset, bytes);
  }
  void recv(std::vector<int> ranks, uint64_t slot, size_t offset, size_t bytes) override {
    inner_->recv(std::move(ranks), slot, offset, bytes);
  }

 private:
  std::unique_ptr<UnboundBuffer> inner_;
  std::shared_ptr<Waits> waits_;
};

class GlooAbort::Transport final : public gloo::transport::Context {
 public:
  Transport(std::shared_ptr<gloo::transport::Context> inner, std::shared_ptr<Waits> waits)
      : Context(inner->rank, inner->size), inner_(std::move(inner)), waits_(std::move(waits)) {}

  std::unique_ptr<gloo::transport::Pair>& getPair(int peer) override {
    return inner_->getPair(peer);
  }
  std::unique_ptr<gloo::transport::Pair>& createPair(int peer) override {
    return inner_->createPair(peer);
  }
  std::unique_ptr<UnboundBuffer> createUnboundBuffer(void* data, size_t bytes) override {
    return std::make_unique<Buffer>(inner_->createUnboundBuffer(data, bytes), waits_);
  }

 private:
  std::shared_ptr<gloo::transport::Context> inner_;
  std::shared_ptr<Waits> waits_;
};

GlooAbort::GlooAbort() : waits_(std::make_shared<Waits>()) {}

void GlooAbort::Trigger() { waits_->Abort(); }

void AbortableContext::AbortOn(const GlooAbort& abort) {
  transportContext_ = std::make_shared<GlooAbort::Transport>(transportContext_, abort.waits_);
}

}  // namespace halfstep
