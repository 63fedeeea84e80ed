#include "worker/collectives/gloo_communicator.h"

#include <gloo/allreduce.h>
#include <gloo/broadcast.h>
#include <gloo/reduce.h>
#include <gloo/rendezvous/context.h>
#include <gloo/transport/tcp/device.h>

#include <chrono>
#include <future>
#include <stdexcept>

#include "common/executor.h"
#include "worker/collectives/gloo_abort.h"

namespace halfstep {
namespace {

// All ranks are at the rendezvous by the time that this counts.
constexpr std::chrono::seconds kConnectTimeout(10);
// A rank may wait here for a peer's whole share of a step. The end of the generation cuts it short.
constexpr std::chrono::minutes kCollectiveTimeout(30);
constexpr std::chrono::milliseconds kAbortInterval(10);
// Gloo moves less than 2 GiB in one call.
constexpr int64_t kMaxBytesPerBroadcast = 256 << 20;
// Its top byte is that of none of Gloo's own collectives. Messages in one slot keep their order.
constexpr uint64_t kExchangeSlot = uint64_t{0x7f} << 56;

// Gloo reports by exception, so its store must too. None leaves this file.
class Store final : public gloo::rendezvous::Store {
 public:
  explicit Store(Rendezvous& rendezvous) : rendezvous_(rendezvous) {}

  void set(const std::string& key, const std::vector<char>& data) override {
    rendezvous_.Set(key, {data.begin(), data.end()});
  }
  std::vector<char> get(const std::string& key) override {
    const StatusOr<std::string> value = rendezvous_.Get(key);
    if (!value.ok()) throw std::runtime_error(Message(value.status()));
    return {value->begin(), value->end()};
  }
  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) get(key);
  }
  void wait(const std::vector<std::string>& keys,
            const std::chrono::milliseconds& /*timeout*/) override {
    wait(keys);
  }

 private:
  Rendezvous& rendezvous_;
};

template <typename Call>
Status Guard(const char* what, const Call& call) {
  try {
    call();
    return OkStatus();
  } catch (const std::exception& error) {
    return Error(StatusCode::kUnavailable, "{}: {}", what, error.what());
  }
}

class GlooCommunicator final : public Communicator {
 public:
  GlooCommunicator(const std::shared_ptr<AbortableContext>& context, const Rendezvous& rendezvous,
                   std::unique_ptr<Backend> adder)
      : rank_(context->rank),
        size_(context->size),
        rendezvous_(rendezvous),
        context_(context),
        adder_(std::move(adder)) {
    context->AbortOn(abort_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void AllReduce(const Tensor& tensor) override {
    Enqueue([this, tensor] {
      gloo::AllreduceOptions options(context_);
      SetUpSum(tensor, options);
      gloo::allreduce(options);
    });
  }

  void Reduce(const Tensor& tensor, int root) override {
    Enqueue([this, tensor, root] {
      gloo::ReduceOptions options(context_);
      SetUpSum(tensor, options);
      options.setRoot(root);
      gloo::reduce(options);
    });
  }

  void Exchange(const Tensor& out, const Tensor& in, int peer) override {
    HS_CHECK(out.dense() && in.dense());
    Enqueue([this, out, in, peer] {
      const auto sent = out ? context_->createUnboundBuffer(out.data, out.bytes()) : nullptr;
      const auto received = in ? context_->createUnboundBuffer(in.data, in.bytes()) : nullptr;
      if (in) received->recv(peer, kExchangeSlot);
      if (out) sent->send(peer, kExchangeSlot);
      if (in) received->waitRecv(kCollectiveTimeout);
      if (out) sent->waitSend(kCollectiveTimeout);
    });
  }

  void Broadcast(const Tensor& tensor, int root) override {
    HS_CHECK(tensor.dense());
    Enqueue([this, tensor, root] {
      for (int64_t offset = 0; offset < tensor.bytes(); offset += kMaxBytesPerBroadcast) {
        gloo::BroadcastOptions options(context_);
        options.setOutput(tensor.data + offset,
                          std::min(kMaxBytesPerBroadcast, tensor.bytes() - offset));
        options.setRoot(root);
        options.setTag(++tag_);
        options.setTimeout(kCollectiveTimeout);
        gloo::broadcast(options);
      }
    });
  }

  void Join() override {
    const auto waiting = rendezvous_.Waiting();
    const auto done = std::make_shared<std::promise<Status>>();
    std::future<Status> result = done->get_future();
    thread_.Post([this, done] { done->set_value(status_); });
    while (result.wait_for(kAbortInterval) == std::future_status::timeout) {
      if (rendezvous_.cancelled()) abort_.Trigger();
    }
    joined_status_ = result.get();
  }
  Status status() override { return joined_status_; }

 private:
  template <typename Options>
  void SetUpSum(const Tensor& tensor, Options& options) {
    HS_CHECK(tensor.dtype != DType::kI32 && tensor.dense());
    if (tensor.dtype == DType::kI64) {
      options.setOutput(tensor.RowAs<int64_t>(), tensor.elements());
    } else if (tensor.dtype == DType::kF32) {
      options.setOutput(tensor.RowAs<float>(), tensor.elements());
    } else {
      options.setOutput(tensor.RowAs<uint16_t>(), tensor.elements());
    }
    options.setReduceFunction(
        [this, dtype = tensor.dtype](void* out, const void* left, const void* right, size_t count) {
          if (count > 0) Add(dtype, left, right, out, static_cast<int64_t>(count));
        });
    options.setTag(++tag_);
    options.setTimeout(kCollectiveTimeout);
  }

  void Add(DType dtype, const void* left, const void* right, void* out, int64_t count) {
    const auto row = [&](const void* data) {
      return Tensor::Dense(static_cast<std::byte*>(const_cast<void*>(data)), dtype, 1, count);
    };
    if (IsFloat(dtype))
      return adder_->Run(kernels::Axpby{.x = row(left), .y = row(right), .out = row(out)});
    // Unsigned, since a rank that has failed sends anything.
    const auto* terms = row(left).RowAs<uint64_t>();
    std::transform(terms, terms + count, row(right).RowAs<uint64_t>(), row(out).RowAs<uint64_t>(),
                   std::plus());
  }

  template <typename Collective>
  void Enqueue(Collective collective) {
    thread_.Post([this, collective] {
      if (!status_.ok()) return;
      status_ = Guard("lost the connection to a peer", collective);
      // Ranks that are waiting for us, and not for the one that died, learn of it this way.
      if (!status_.ok()) context_.reset();
    });
  }

  const int rank_;
  const int size_;
  const Rendezvous rendezvous_;
  GlooAbort abort_;
  Status joined_status_;
  std::shared_ptr<gloo::Context> context_;
  std::unique_ptr<Backend> adder_;
  uint32_t tag_ = 0;
  Status status_;
  Executor thread_;  // Owns the four above.
};

}  // namespace

StatusOr<std::unique_ptr<Communicator>> ConnectGloo(Rendezvous& rendezvous, int rank, int size,
                                                    const std::string& host,
                                                    std::unique_ptr<Backend> adder) {
  rendezvous.Set(fmt::format("ready/{}", rank), "");
  for (int peer = 0; peer < size; ++peer)
    HS_RETURN_IF_ERROR(rendezvous.Get(fmt::format("ready/{}", peer)).status());

  auto context = std::make_shared<AbortableContext>(rank, size);
  HS_RETURN_IF_ERROR(Guard("cannot connect to the other workers (see --advertise-host)", [&] {
    gloo::transport::tcp::attr attributes;
    attributes.hostname = host;
    std::shared_ptr<gloo::transport::Device> device =
        gloo::transport::tcp::CreateDevice(attributes);
    Store store(rendezvous);
    context->setTimeout(kConnectTimeout);
    context->connectFullMesh(store, device);
  }));
  return std::make_unique<GlooCommunicator>(context, rendezvous, std::move(adder));
}

}  // namespace halfstep
