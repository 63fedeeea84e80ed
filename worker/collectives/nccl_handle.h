#pragma once

#include <absl/functional/function_ref.h>
#include <nccl.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>

#include "worker/collectives/rendezvous.h"

namespace halfstep {

// One of NCCL's communicators in non-blocking mode, and its first error. Any thread may call.
//
// A collective whose peer has died never ends, and the device's thread may be stuck behind it
// inside any CUDA call that loads a kernel or frees memory. So a thread of this handle's own
// watches for errors and for the end of the generation, and then aborts the communicator. That
// thread shares the handle, since NCCL's abort waits for the other ranks on this machine, and one
// may be frozen.
class NcclHandle {
 public:
  // The GPU to connect, and its rank among `size` members.
  struct Options {
    int ordinal = 0;  // Of the calling thread's current GPU.
    int rank = 0;
    int size = 0;
    // Whether to put an unexplained CUDA error down to memory.
    bool short_of_memory = false;
  };

  // Waits until the ranks have connected, or have failed to, which status() then tells.
  static StatusOr<std::shared_ptr<NcclHandle>> Connect(std::shared_ptr<Rendezvous> rendezvous,
                                                       const Options& options);

  // Runs `call` on the communicator, unless that has failed, and waits until NCCL has accepted it.
  // Returns false if the call was not made or was cut short; its kernel may then not be on its
  // stream.
  bool Call(absl::FunctionRef<ncclResult_t(ncclComm_t)> call);

  // Returns kResourceExhausted if NCCL ran out of GPU memory, and kUnavailable if a peer was lost.
  Status status();

  // Aborts the communicator, since ncclCommDestroy needs peers that may be gone. Returns when the
  // abort has ended, or has gone on for `patience`.
  void Close(std::chrono::milliseconds patience);

 private:
  NcclHandle(std::shared_ptr<Rendezvous> rendezvous, const Options& options)
      : rendezvous_(std::move(rendezvous)), options_(options) {}

  StatusOr<ncclUniqueId> ShareId();
  void AwaitCall(ncclResult_t result);
  // Notes any error, or the end of the generation. After either it returns ncclInternalError.
  ncclResult_t Poll();
  // With mutex_ held.
  void Fail(ncclResult_t result);
  Status Explain(ncclResult_t result) const;
  void Watch();

  const std::shared_ptr<Rendezvous> rendezvous_;
  const Options options_;
  ncclComm_t communicator_ = nullptr;
  std::atomic<bool> in_progress_ = false;
  std::mutex mutex_;  // For calls on the communicator, and what follows.
  Status status_;
  std::optional<std::chrono::steady_clock::time_point> abort_start_;
  bool aborted_ = false;
  std::condition_variable abort_changed_;
};

}  // namespace halfstep
