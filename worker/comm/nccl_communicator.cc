// NCCL in non-blocking mode, on a stream of its own that events tie to the compute stream.
//
// A collective whose peer has died never ends, and the device's thread may be stuck behind it
// inside any CUDA call that loads a kernel or frees memory. So a second thread watches for errors
// and for the end of the generation, and aborts. NCCL allows that while no other call is being
// made.

#include <nccl.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <future>
#include <mutex>
#include <thread>

#include "kernels/cuda/backend.h"
#include "worker/comm/nccl_module.h"

namespace halfstep {
namespace {

constexpr const char* kIdKey = "nccl-id";
constexpr std::chrono::milliseconds kWatchInterval(2);
constexpr std::chrono::seconds kAbortTimeout(60);

ncclDataType_t TypeOf(const Tensor& tensor) {
  if (tensor.dtype == DType::kI64) return ncclInt64;
  if (tensor.dtype == DType::kF16) return ncclFloat16;
  return tensor.dtype == DType::kBF16 ? ncclBfloat16 : ncclFloat32;
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(cuda::CudaBackend& backend, std::shared_ptr<Rendezvous> rendezvous, int rank,
                   int size)
      : backend_(backend), rendezvous_(std::move(rendezvous)), rank_(rank), size_(size) {}

  ~NcclCommunicator() override {
    // By abort, since ncclCommDestroy needs peers that may be gone.
    Fail(absl::CancelledError("closed"));
    if (watcher_.valid() && watcher_.wait_for(kAbortTimeout) == std::future_status::timeout) {
      // Even an abort may wait for a frozen peer on the same machine.
      std::fputs("NCCL's abort has hung, which only a new process cures\n", stderr);
      std::_Exit(1);
    }
    if (ready_ != nullptr) cudaEventDestroy(ready_);
    if (done_ != nullptr) cudaEventDestroy(done_);
    if (stream_ != nullptr) cudaStreamDestroy(stream_);
  }

  Status Open() {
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
    if (!compute.ok()) return absl::InternalError(compute.TakeFailure().message);

    HS_ASSIGN_OR_RETURN(const ncclUniqueId id, ShareId());
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    const ncclResult_t result = ncclCommInitRankConfig(&communicator_, size_, id, rank_, &config);
    watcher_ =
        std::async(std::launch::async, [this, ordinal = compute.ordinal()] { Watch(ordinal); });
    Finish(result);
    // NCCL's errors show in status(). Returning one here would destroy the communicator, and so
    // wait for an abort that may itself be waiting for peers to hear of our report.
    return OkStatus();
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void AllReduce(const Tensor& tensor) override {
    HS_CHECK(tensor.dtype != DType::kI32 && tensor.dense());
    Issue([&] {
      return ncclAllReduce(tensor.data, tensor.data, tensor.elements(), TypeOf(tensor), ncclSum,
                           communicator_, stream_);
    });
  }

  void Broadcast(const Tensor& tensor, int root) override {
    HS_CHECK(tensor.dense());
    Issue([&] {
      return ncclBroadcast(tensor.data, tensor.data, tensor.bytes(), ncclUint8, root, communicator_,
                           stream_);
    });
  }

  void Reduce(const Tensor& tensor, int root) override {
    HS_CHECK(tensor.dtype != DType::kI32 && tensor.dense());
    Issue([&] {
      return ncclReduce(tensor.data, tensor.data, tensor.elements(), TypeOf(tensor), ncclSum, root,
                        communicator_, stream_);
    });
  }

  // In a group, or each rank's send would wait for the other's receive.
  void Exchange(const Tensor& out, const Tensor& in, int peer) override {
    HS_CHECK(out.dense() && in.dense());
    Issue([&] {
      ncclResult_t result = ncclGroupStart();
      const auto sound = [&] { return result == ncclSuccess || result == ncclInProgress; };
      if (!sound()) return result;
      if (out) result = ncclSend(out.data, out.bytes(), ncclUint8, peer, communicator_, stream_);
      if (in && sound())
        result = ncclRecv(in.data, in.bytes(), ncclUint8, peer, communicator_, stream_);
      const ncclResult_t ended = ncclGroupEnd();
      return sound() ? ended : result;
    });
  }

  void Join() override {
    cuda::Stream& compute = backend_.stream();
    compute.Check(cudaStreamWaitEvent(compute.handle(), done_, 0), "cudaStreamWaitEvent");
  }

  Status status() override {
    // A collective that met an error may end as if it had not.
    Poll();
    const std::lock_guard lock(mutex_);
    return status_;
  }

 private:
  StatusOr<ncclUniqueId> ShareId() {
    ncclUniqueId id{};
    if (rank_ == 0) {
      if (const ncclResult_t result = ncclGetUniqueId(&id); result != ncclSuccess)
        return Explain(result);
      rendezvous_->Set(kIdKey, {id.internal, sizeof(id.internal)});
    }
    HS_ASSIGN_OR_RETURN(const std::string bytes, rendezvous_->Get(kIdKey));
    if (bytes.size() != sizeof(id.internal))
      return absl::InternalError("a peer's NCCL id has another size");
    std::memcpy(id.internal, bytes.data(), bytes.size());
    return id;
  }

  // Puts a collective after what the compute stream has been given.
  template <typename Call>
  void Issue(const Call& call) {
    cuda::Stream& compute = backend_.stream();
    compute.Check(cudaEventRecord(ready_, compute.handle()), "cudaEventRecord");
    compute.Check(cudaStreamWaitEvent(stream_, ready_, 0), "cudaStreamWaitEvent");
    std::unique_lock lock(mutex_);
    if (!status_.ok()) return;
    const ncclResult_t result = call();
    in_progress_ = result == ncclInProgress;
    lock.unlock();
    Finish(result);
    // A call that was cut short has no end to mark. The destructor waits for its abort instead.
    if (!in_progress_) compute.Check(cudaEventRecord(done_, stream_), "cudaEventRecord");
  }

  // While a call is in progress its kernel may not be on the stream yet, and the communicator takes
  // no other call.
  void Finish(ncclResult_t result) {
    if (result != ncclSuccess && result != ncclInProgress) Fail(Explain(result));
    while (result == ncclInProgress && Poll() == ncclInProgress) std::this_thread::yield();
  }

  // Notes any error, or the end of the generation. After either it returns ncclInternalError.
  ncclResult_t Poll() {
    const std::lock_guard lock(mutex_);
    if (!status_.ok()) return ncclInternalError;
    ncclResult_t state = ncclSuccess;
    if (const ncclResult_t asked = ncclCommGetAsyncError(communicator_, &state);
        asked != ncclSuccess)
      state = asked;
    in_progress_ = state == ncclInProgress;
    if (state != ncclSuccess && state != ncclInProgress) status_ = Explain(state);
    if (rendezvous_->cancelled())
      status_.Update(absl::UnavailableError("the generation ended during a collective"));
    return status_.ok() ? state : ncclInternalError;
  }

  // Once status_ is an error no one else calls NCCL, so the abort needs no lock.
  void Watch(int ordinal) {
    cudaSetDevice(ordinal);
    while (communicator_ != nullptr && Poll() != ncclInternalError)
      std::this_thread::sleep_for(kWatchInterval);
    if (communicator_ != nullptr) ncclCommAbort(communicator_);
  }

  void Fail(const Status& why) {
    const std::lock_guard lock(mutex_);
    status_.Update(why);
  }

  static Status Explain(ncclResult_t result) {
    // A peer's death can show as any other error, internal and CUDA ones among them.
    const bool misuse = result == ncclInvalidArgument || result == ncclInvalidUsage;
    return Error(misuse ? StatusCode::kInternal : StatusCode::kUnavailable,
                 "NCCL: {} {} (try `halfstep doctor`)", ncclGetErrorString(result),
                 ncclGetLastError(nullptr));
  }

  cuda::CudaBackend& backend_;
  const std::shared_ptr<Rendezvous> rendezvous_;
  const int rank_;
  const int size_;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t ready_ = nullptr;
  cudaEvent_t done_ = nullptr;
  ncclComm_t communicator_ = nullptr;
  std::mutex mutex_;  // For calls on the communicator, and status_.
  Status status_;
  std::atomic<bool> in_progress_ = false;
  std::future<void> watcher_;
};

int Version() {
  int version = 0;
  ncclGetVersion(&version);
  return version;
}

StatusOr<std::unique_ptr<Communicator>> Connect(Backend& backend,
                                                std::shared_ptr<Rendezvous> rendezvous, int rank,
                                                int size) {
  auto communicator = std::make_unique<NcclCommunicator>(dynamic_cast<cuda::CudaBackend&>(backend),
                                                         std::move(rendezvous), rank, size);
  HS_RETURN_IF_ERROR(communicator->Open());
  return communicator;
}

}  // namespace
}  // namespace halfstep

const halfstep::NcclModule kHalfstepNccl = {&halfstep::Version, &halfstep::Connect};
