#include "worker/collectives/host_staging.h"

#include <algorithm>
#include <deque>
#include <utility>
#include <vector>

namespace halfstep {
namespace {

class HostStaging final : public Communicator {
 public:
  HostStaging(Device& device, std::unique_ptr<Communicator> host)
      : device_(device), host_(std::move(host)) {}

  int rank() const override { return host_->rank(); }
  int size() const override { return host_->size(); }
  void AllReduce(const Tensor& tensor) override { host_->AllReduce(CopyOut(tensor)); }
  void Broadcast(const Tensor& tensor, int root) override {
    host_->Broadcast(root == rank() ? CopyOut(tensor, /*comes_back=*/false) : MakeRoom(tensor),
                     root);
  }
  void Reduce(const Tensor& tensor, int root) override {
    host_->Reduce(CopyOut(tensor, /*comes_back=*/root == rank()), root);
  }
  void Exchange(const Tensor& out, const Tensor& in, int peer) override {
    const Tensor sent = out ? CopyOut(out, /*comes_back=*/false) : Tensor{};
    host_->Exchange(sent, in ? MakeRoom(in) : Tensor{}, peer);
  }

  void Join() override {
    host_->Join();
    status_ = host_->status();
    status_.Update(std::exchange(device_status_, OkStatus()));
    for (size_t i = 0; i < pending_ && status_.ok(); ++i) {
      if (copies_[i].tensor) device_.Upload(copies_[i].bytes, copies_[i].tensor);
    }
    pending_ = 0;
  }

  Status status() override { return status_; }

 private:
  struct Copy {
    Tensor tensor;
    std::vector<std::byte> bytes;
  };

  Tensor MakeRoom(const Tensor& tensor, bool comes_back = true) {
    if (pending_ == copies_.size()) copies_.emplace_back();
    Copy& copy = copies_[pending_++];
    copy.tensor = comes_back ? tensor : Tensor{};
    copy.bytes.resize(tensor.bytes());
    return Tensor::Dense(copy.bytes.data(), tensor.dtype, tensor.rows, tensor.columns);
  }

  // If the device has failed, the collective still runs, on zeros, so that the peers do not hang.
  Tensor CopyOut(const Tensor& tensor, bool comes_back = true) {
    const Tensor copy = MakeRoom(tensor, comes_back);
    const std::span bytes(copy.data, copy.bytes());
    const Status status = device_.Download(tensor, bytes);
    if (!status.ok()) std::ranges::fill(bytes, std::byte{0});
    // A lack of memory stays the device's error, which it recovers from. The group is still sound.
    absl::IsResourceExhausted(status) ? device_.FailAllocation(status)
                                      : device_status_.Update(status);
    return copy;
  }

  Device& device_;
  std::deque<Copy> copies_;  // Kept from step to step, for their memory.
  size_t pending_ = 0;
  Status status_;
  Status device_status_;                // Since the last Join.
  std::unique_ptr<Communicator> host_;  // Last, as it may still be using the copies.
};

}  // namespace

std::unique_ptr<Communicator> StageThroughHost(Device& device, std::unique_ptr<Communicator> host) {
  return std::make_unique<HostStaging>(device, std::move(host));
}

}  // namespace halfstep
