// Collectives over NCCL, on a stream of their own that events tie to the compute stream.

#include <cstdio>
#include <thread>

#include "kernels/cuda/backend.h"
#include "worker/collectives/nccl_handle.h"
#include "worker/collectives/nccl_module.h"

namespace halfstep {
namespace {

// An abort first stops NCCL's kernels, and then waits for the other ranks on this machine. After
// this long it is left to end by itself.
constexpr std::chrono::seconds kAbortPatience(1);
constexpr std::chrono::seconds kDrainTimeout(60);

ncclDataType_t TypeOf(const Tensor& tensor) {
  if (tensor.dtype == DType::kI64) return ncclInt64;
  if (tensor.dtype == DType::kF16) return ncclFloat16;
  return tensor.dtype == DType::kBF16 ? ncclBfloat16 : ncclFloat32;
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(cuda::CudaBackend& backend, int rank, int size)
      : backend_(backend), rank_(rank), size_(size) {}

  ~NcclCommunicator() override {
    if (handle_ != nullptr) {
      handle_->Close(kAbortPatience);
      Drain();
    }
    if (ready_ != nullptr) cudaEventDestroy(ready_);
    if (done_ != nullptr) cudaEventDestroy(done_);
    if (stream_ != nullptr) cudaStreamDestroy(stream_);
  }

  Status Open(std::shared_ptr<Rendezvous> rendezvous) {
    cuda::Stream& compute = backend_.stream();
    int lowest = 0;
    int highest = 0;
    // With priority, a bucket starts as soon as it is ready instead of behind the backward pass.
    compute.Check(cudaDeviceGetStreamPriorityRange(&lowest, &highest),
                  "cudaDeviceGetStreamPriorityRange");
    compute.Check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, highest),
                  "cudaStreamCreateWithPriority");
    compute.Check(cudaEventCreateWithFlags(&ready_, cudaEventDisableTiming),
                  "cudaEventCreateWithFlags");
    compute.Check(cudaEventCreateWithFlags(&done_, cudaEventDisableTiming),
                  "cudaEventCreateWithFlags");
    if (!compute.ok()) return backend_.TakeError();

    // NCCL's errors show in status(). Returning one here would destroy the communicator, and so
    // delay the report that tells the peers to abort as well.
    HS_ASSIGN_OR_RETURN(
        handle_, NcclHandle::Connect(std::move(rendezvous),
                                     {compute.ordinal(), rank_, size_, compute.ShortOfMemory()}));
    return OkStatus();
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void AllReduce(const Tensor& tensor) override {
    HS_CHECK(tensor.dtype != DType::kI32 && tensor.dense());
    Issue([&](ncclComm_t communicator) {
      return ncclAllReduce(tensor.data, tensor.data, tensor.elements(), TypeOf(tensor), ncclSum,
                           communicator, stream_);
    });
  }

  void Broadcast(const Tensor& tensor, int root) override {
    HS_CHECK(tensor.dense());
    Issue([&](ncclComm_t communicator) {
      return ncclBroadcast(tensor.data, tensor.data, tensor.bytes(), ncclUint8, root, communicator,
                           stream_);
    });
  }

  void Reduce(const Tensor& tensor, int root) override {
    HS_CHECK(tensor.dtype != DType::kI32 && tensor.dense());
    Issue([&](ncclComm_t communicator) {
      return ncclReduce(tensor.data, tensor.data, tensor.elements(), TypeOf(tensor), ncclSum, root,
                        communicator, stream_);
    });
  }

  // In a group, or each rank's send would wait for the other's receive.
  void Exchange(const Tensor& out, const Tensor& in, int peer) override {
    HS_CHECK(out.dense() && in.dense());
    Issue([&](ncclComm_t communicator) {
      ncclResult_t result = ncclGroupStart();
      const auto sound = [&] { return result == ncclSuccess || result == ncclInProgress; };
      if (!sound()) return result;
      if (out) result = ncclSend(out.data, out.bytes(), ncclUint8, peer, communicator, stream_);
      if (in && sound())
        result = ncclRecv(in.data, in.bytes(), ncclUint8, peer, communicator, stream_);
      const ncclResult_t ended = ncclGroupEnd();
      return sound() ? ended : result;
    });
  }

  void Join() override {
    cuda::Stream& compute = backend_.stream();
    compute.Check(cudaStreamWaitEvent(compute.handle(), done_, 0), "cudaStreamWaitEvent");
  }

  Status status() override { return handle_->status(); }

 private:
  // Puts a collective after what the compute stream has been given.
  void Issue(absl::FunctionRef<ncclResult_t(ncclComm_t)> call) {
    cuda::Stream& compute = backend_.stream();
    compute.Check(cudaEventRecord(ready_, compute.handle()), "cudaEventRecord");
    compute.Check(cudaStreamWaitEvent(stream_, ready_, 0), "cudaStreamWaitEvent");
    // A call that was cut short has no end to mark. The destructor waits for it instead.
    if (handle_->Call(call)) compute.Check(cudaEventRecord(done_, stream_), "cudaEventRecord");
  }

  // Waits until NCCL's kernels have let go of the tensors.
  void Drain() {
    const auto deadline = std::chrono::steady_clock::now() + kDrainTimeout;
    while (cudaStreamQuery(stream_) == cudaErrorNotReady) {
      if (std::chrono::steady_clock::now() > deadline) {
        std::fputs("an aborted NCCL kernel has not ended, which only a new process cures\n",
                   stderr);
        std::_Exit(1);
      }
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }

  cuda::CudaBackend& backend_;
  const int rank_;
  const int size_;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t ready_ = nullptr;
  cudaEvent_t done_ = nullptr;
  std::shared_ptr<NcclHandle> handle_;
};

int Version() {
  int version = 0;
  ncclGetVersion(&version);
  return version;
}

StatusOr<std::unique_ptr<Communicator>> Connect(Backend& backend,
                                                std::shared_ptr<Rendezvous> rendezvous, int rank,
                                                int size) {
  auto communicator =
      std::make_unique<NcclCommunicator>(dynamic_cast<cuda::CudaBackend&>(backend), rank, size);
  HS_RETURN_IF_ERROR(communicator->Open(std::move(rendezvous)));
  return communicator;
}

}  // namespace
}  // namespace halfstep

const halfstep::NcclModule kHalfstepNccl = {&halfstep::Version, &halfstep::Connect};
