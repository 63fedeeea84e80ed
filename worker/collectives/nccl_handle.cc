#include "worker/collectives/nccl_handle.h"

#include <absl/strings/match.h>
#include <cuda_runtime_api.h>

#include <cstring>
#include <thread>

namespace halfstep {
namespace {

constexpr const char* kIdKey = "nccl-id";
constexpr std::chrono::milliseconds kWatchInterval(2);

}  // namespace

StatusOr<std::shared_ptr<NcclHandle>> NcclHandle::Connect(std::shared_ptr<Rendezvous> rendezvous,
                                                          const Options& options) {
  std::shared_ptr<NcclHandle> handle(new NcclHandle(std::move(rendezvous), options));
  HS_ASSIGN_OR_RETURN(const ncclUniqueId id, handle->ShareId());
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  const ncclResult_t result =
      ncclCommInitRankConfig(&handle->communicator_, options.size, id, options.rank, &config);
  if (handle->communicator_ == nullptr) return handle->Explain(result);
  std::thread([handle] { handle->Watch(); }).detach();
  handle->AwaitCall(result);
  return handle;
}

StatusOr<ncclUniqueId> NcclHandle::ShareId() {
  ncclUniqueId id{};
  if (options_.rank == 0) {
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

bool NcclHandle::Call(absl::FunctionRef<ncclResult_t(ncclComm_t)> call) {
  std::unique_lock lock(mutex_);
  if (!status_.ok()) return false;
  const ncclResult_t result = call(communicator_);
  in_progress_ = result == ncclInProgress;
  lock.unlock();
  AwaitCall(result);
  return !in_progress_;
}

// While a call is in progress its kernel may not be on the stream yet, and the communicator takes
// no other call.
void NcclHandle::AwaitCall(ncclResult_t result) {
  if (result != ncclSuccess && result != ncclInProgress) {
    const std::lock_guard lock(mutex_);
    Fail(result);
  }
  while (result == ncclInProgress && Poll() == ncclInProgress) std::this_thread::yield();
}

Status NcclHandle::status() {
  // A collective that met an error may end as if it had not.
  Poll();
  const std::lock_guard lock(mutex_);
  return status_;
}

ncclResult_t NcclHandle::Poll() {
  const std::lock_guard lock(mutex_);
  if (!status_.ok()) return ncclInternalError;
  ncclResult_t state = ncclSuccess;
  if (const ncclResult_t asked = ncclCommGetAsyncError(communicator_, &state); asked != ncclSuccess)
    state = asked;
  in_progress_ = state == ncclInProgress;
  if (state != ncclSuccess && state != ncclInProgress) Fail(state);
  if (rendezvous_->cancelled())
    status_.Update(absl::UnavailableError("the generation ended during a collective"));
  return status_.ok() ? state : ncclInternalError;
}

void NcclHandle::Fail(ncclResult_t result) {
  status_.Update(Explain(result));
  // The rank's other communicators abort too. The device may be waiting in one of them for a peer
  // that is waiting for this one.
  rendezvous_->Cancel();
}

Status NcclHandle::Explain(ncclResult_t result) const {
  const std::string detail = ncclGetLastError(nullptr);
  // NCCL has no code for GPU memory. These are the words of its src/include/alloc.h, and CUDA's.
  const bool names_memory = absl::StrContains(detail, "Failed to CUDA malloc") ||
                            absl::StrContains(detail, "Failed to CUDA calloc") ||
                            absl::StrContains(detail, "out of memory");
  if (result == ncclUnhandledCudaError && (names_memory || options_.short_of_memory))
    return Error(StatusCode::kResourceExhausted, "the GPU is out of memory inside NCCL ({})",
                 detail);
  // A peer's death can show as any other error, internal and CUDA ones among them.
  const bool misuse = result == ncclInvalidArgument || result == ncclInvalidUsage;
  return Error(misuse ? StatusCode::kInternal : StatusCode::kUnavailable,
               "NCCL: {} {} (try `halfstep doctor`)", ncclGetErrorString(result), detail);
}

// NCCL allows an abort while no other call is being made, which holds once status_ is an error.
void NcclHandle::Watch() {
  cudaSetDevice(options_.ordinal);
  while (Poll() != ncclInternalError) std::this_thread::sleep_for(kWatchInterval);
  std::unique_lock lock(mutex_);
  abort_start_ = std::chrono::steady_clock::now();
  abort_changed_.notify_all();
  lock.unlock();
  ncclCommAbort(communicator_);
  lock.lock();
  aborted_ = true;
  abort_changed_.notify_all();
}

void NcclHandle::Close(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  status_.Update(absl::CancelledError("closed"));
  abort_changed_.wait(lock, [this] { return abort_start_.has_value(); });
  abort_changed_.wait_until(lock, *abort_start_ + patience, [this] { return aborted_; });
}

}  // namespace halfstep
