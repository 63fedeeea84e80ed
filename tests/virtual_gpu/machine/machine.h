// The GPUs of one process: their streams, memory and errors. Work only runs when the host waits for
// it, so host code that forgets to wait never sees a result.
#pragma once

#include <driver_types.h>

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "tests/virtual_gpu/machine/memory.h"
#include "tests/virtual_gpu/machine/traffic.h"

namespace halfstep::virtual_gpu {

// From the VIRTUAL_GPU_ variables of the environment, which docs/cuda.md lists.
struct Settings {
  int count;
  int capability;
  size_t memory_bytes;
  int64_t fault_at_launch;  // This launch poisons the context, as an illegal address would.
  bool broken;              // The driver is there, and cannot start.
  // Just before the first allocation that a library makes for this purpose, another program takes
  // all the free memory. It keeps that until this process frees some of its own.
  std::string full_at;

  size_t most_shared_bytes() const;
};

// Returns false if it is waiting for another process, and must be run again.
using Work = std::function<bool(const Operation&)>;

struct Stream {
  bool live = false;
  int device = 0;
  Clock clock{};  // What the next operation comes after.
  std::deque<std::pair<Operation, Work>> queue;
  bool asked = true;          // The host has been told that the work so far has not ended.
  int calls_in_progress = 0;  // NCCL calls whose kernels have yet to be put here.
};

class Machine {
 public:
  // Holds the machine's lock for as long as it lives. Every call of a stand-in starts with one.
  class Access {
   public:
    Access();
    Machine* operator->() const { return &machine_; }
    Machine& operator*() const { return machine_; }
    // Runs everything on the current device, and lets other threads in while it waits.
    void Synchronize();

   private:
    Machine& machine_;
    std::unique_lock<std::mutex> lock_;
  };

  // The calling thread's.
  static int& current_device();

  cudaStream_t CreateStream();
  Stream& Find(cudaStream_t handle);
  // As Find, and it must be the current device's.
  Stream& FindCurrent(cudaStream_t handle);

  void Enqueue(cudaStream_t handle, const char* activity, Work work);
  // The same, and counts as a kernel.
  void Launch(cudaStream_t handle, const char* activity, Work work);
  // Runs what can run. If that reaches `clock`, the host is ordered after it, and it returns true.
  bool Reach(const Clock& clock);
  bool Reached(const Clock& clock) const;

  size_t FreeBytes(int device) const;
  // For the memory that a library takes behind its caller's back. False if there is too little.
  bool AllocateForLibrary(std::string_view purpose, int device, size_t bytes);
  void FreeForLibrary(int device, size_t bytes) { library_bytes_[device] -= bytes; }

  const Settings settings;
  Memory memory;
  Counters counters;
  std::optional<Traffic> traffic;  // If VIRTUAL_GPU_TRAFFIC is 1, since it is slow.
  cudaError_t sticky_error = cudaSuccess;
  bool full = false;  // Another program has all the free memory.

 private:
  Machine();
  bool RunNext(Stream& stream);

  std::mutex mutex_;
  std::array<Stream, kMaxStreams> streams_;
  Clock done_{};
  Clock host_{};
  std::map<int, size_t> library_bytes_;  // By device.
  bool was_full_ = false;
};

// The value of an environment variable, or else empty.
std::string Variable(const char* name);

void Merge(const Clock& other, Clock& clock);

}  // namespace halfstep::virtual_gpu
