// Stands in for the CUDA runtime's devices, memory, streams and events. A call that is not here is
// not modelled, and whatever needs it fails to load. Quoted titles are from the "CUDA Runtime API".

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstring>
#include <memory>
#include <optional>

#include "tests/virtual_gpu/libraries/runtime_call.h"
#include "tests/virtual_gpu/machine/violation.h"

namespace halfstep::virtual_gpu {
namespace {

struct Event {
  int device;
  Clock clock{};  // One that was never recorded counts as complete.
  // If it keeps time: when its stream last got to it.
  std::shared_ptr<std::optional<std::chrono::steady_clock::time_point>> time;
};

std::map<const std::byte*, size_t> pinned;

void RequirePinned(const void* memory, size_t bytes) {
  const auto* start = static_cast<const std::byte*>(memory);
  const auto after = pinned.upper_bound(start);
  // "API synchronization behavior": a copy with pageable memory may wait for the stream.
  Require(after != pinned.begin() &&
              start + bytes <= std::prev(after)->first + std::prev(after)->second,
          "an asynchronous copy uses host memory that is not pinned");
}

void Upload(Machine& machine, void* to, const void* from, size_t bytes, cudaStream_t stream) {
  RequirePinned(from, bytes);
  machine.Enqueue(stream, "a copy to the device",
                  [=, &machine, then = std::string(static_cast<const char*>(from), bytes)](
                      const Operation& operation) {
                    RequirePinned(from, bytes);
                    Require(std::memcmp(from, then.data(), bytes) == 0,
                            "pinned memory changed while a copy from it was in flight");
                    std::memcpy(machine.memory.Write(to, bytes, operation), from, bytes);
                    return true;
                  });
}

void Download(Machine& machine, void* to, const void* from, size_t bytes, cudaStream_t stream) {
  RequirePinned(to, bytes);
  machine.Enqueue(stream, "a copy to the host", [=, &machine](const Operation& operation) {
    RequirePinned(to, bytes);
    std::memcpy(to, machine.memory.Read(from, bytes, operation), bytes);
    return true;
  });
}

}  // namespace

// The headers give these C linkage, so the namespace does not change their names.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

cudaError_t cudaGetLastError() {
  const cudaError_t sticky = Machine::Access()->sticky_error;
  return sticky != cudaSuccess ? sticky : std::exchange(last_error, cudaSuccess);
}

const char* cudaGetErrorName(cudaError_t error) {
  return error == cudaErrorIllegalAddress ? "cudaErrorIllegalAddress" : "cudaError";
}

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorIllegalAddress) return "an illegal memory access was encountered";
  if (error == cudaErrorSystemDriverMismatch)
    return "system has unsupported display driver / cuda driver combination";
  return error == cudaErrorMemoryAllocation ? "out of memory"
                                            : "an invalid argument or configuration";
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  return RuntimeCall([&](Machine::Access& machine) {
    if (machine->settings.broken) return cudaErrorSystemDriverMismatch;
    if (machine->settings.count == 0) return cudaErrorNoDevice;
    *count = machine->settings.count;
    return cudaSuccess;
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return RuntimeCall([&](Machine::Access& machine) {
    if (device < 0 || device >= machine->settings.count) return cudaErrorInvalidDevice;
    *properties = {.name = "Virtual GPU",
                   .uuid = {{static_cast<char>(device + 1)}},
                   .totalGlobalMem = machine->settings.memory_bytes};
    properties->major = machine->settings.capability / 10;
    properties->minor = machine->settings.capability % 10;
    return cudaSuccess;
  });
}

// The sizes and clocks are made up. They give the code that computes peak rates something to work
// on.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  const std::map<cudaDeviceAttr, int> values = {{cudaDevAttrMultiProcessorCount, 1},
                                                {cudaDevAttrClockRate, 1'000'000},
                                                {cudaDevAttrMemoryClockRate, 1'000'000},
                                                {cudaDevAttrGlobalMemoryBusWidth, 64}};
  Require(values.contains(attribute), "this device attribute is not modelled");
  *value = values.at(attribute);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = Machine::current_device();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return RuntimeCall([&](Machine::Access& machine) {
    if (device < 0 || device >= machine->settings.count) return cudaErrorInvalidDevice;
    Machine::current_device() = device;
    return cudaSuccess;
  });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return RuntimeCall([&](Machine::Access& machine) {
    *total = machine->settings.memory_bytes;
    *free = machine->FreeBytes(Machine::current_device());
  });
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return RuntimeCall([&](Machine::Access& machine) {
    const int device = Machine::current_device();
    if (bytes > machine->FreeBytes(device)) return cudaErrorMemoryAllocation;
    ++machine->counters.allocations;
    *memory = machine->memory.Allocate(device, bytes);
    return cudaSuccess;
  });
}

// "cudaFree" may synchronise. Here it always does, so that a wait which is hidden in it is counted.
cudaError_t cudaFree(void* memory) {
  return RuntimeCall([&](Machine::Access& machine) {
    if (memory == nullptr) return;
    machine.Synchronize();
    machine->full = false;
    Require(machine->memory.Free(memory), "cudaFree of what cudaMalloc did not return");
  });
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned flags) {
  Require(flags == cudaHostAllocDefault, "these flags of cudaHostAlloc are not modelled");
  return RuntimeCall([&](Machine::Access& machine) {
    ++machine->counters.allocations;
    pinned[static_cast<std::byte*>(*memory = std::malloc(bytes))] = bytes;
  });
}

cudaError_t cudaFreeHost(void* memory) {
  return RuntimeCall([&](Machine::Access& /*machine*/) {
    Require(pinned.erase(static_cast<std::byte*>(memory)) > 0,
            "cudaFreeHost of what is not pinned");
    std::free(memory);
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  Require(kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToHost,
          "this kind of copy is not modelled");
  return RuntimeCall([&](Machine::Access& machine) {
    (kind == cudaMemcpyHostToDevice ? Upload : Download)(*machine, to, from, bytes, stream);
  });
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  return RuntimeCall([&](Machine::Access& machine) {
    machine->Enqueue(stream, "cudaMemsetAsync", [=, &gpu = *machine](const Operation& operation) {
      std::memset(gpu.memory.Write(memory, bytes, operation), value, bytes);
      return true;
    });
  });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  Require(flags == cudaStreamNonBlocking,
          "a stream that synchronises with the default one is not modelled");
  return RuntimeCall([&](Machine::Access& machine) { *stream = machine->CreateStream(); });
}

// Priority changes no order that a program may rely on.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return cudaStreamCreateWithFlags(stream, flags);
}

// "cudaStreamDestroy": work that is on it still runs.
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return RuntimeCall([&](Machine::Access& machine) { machine->Find(stream).live = false; });
}

// The first answer about new work is always "not ready", even if another thread's wait has run it.
cudaError_t cudaStreamQuery(cudaStream_t handle) {
  return RuntimeCall([&](Machine::Access& machine) {
    Stream& stream = machine->Find(handle);
    if (!std::exchange(stream.asked, true)) {
      ++machine->counters.host_waits;
      return cudaErrorNotReady;
    }
    return machine->Reach(stream.clock) ? cudaSuccess : cudaErrorNotReady;
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  Require(flags == cudaEventDisableTiming || flags == cudaEventDefault,
          "these flags of an event are not modelled");
  auto* made = new Event{Machine::current_device()};
  if (flags == cudaEventDefault)
    made->time = std::make_shared<decltype(Event::time)::element_type>();
  *event = reinterpret_cast<cudaEvent_t>(made);
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete reinterpret_cast<Event*>(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream) {
  return RuntimeCall([&](Machine::Access& machine) {
    auto* event = reinterpret_cast<Event*>(handle);
    // "cudaEventRecord": the two must be in the same context.
    Require(event->device == machine->Find(stream).device,
            "an event is recorded on another GPU's stream");
    // NCCL User Guide, "Nonblocking Group Operation".
    Require(machine->Find(stream).calls_in_progress == 0,
            "an event is recorded while an NCCL call on its stream is in progress");
    if (event->time) {
      machine->Enqueue(stream, "cudaEventRecord",
                       [time = event->time](const Operation& /*operation*/) {
                         *time = std::chrono::steady_clock::now();
                         return true;
                       });
    }
    event->clock = machine->Find(stream).clock;
  });
}

// "cudaEventElapsedTime": both must keep time, and have been recorded and reached.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return RuntimeCall([&](Machine::Access& machine) {
    const Event& first = *reinterpret_cast<Event*>(start);
    const Event& second = *reinterpret_cast<Event*>(end);
    if (!machine->Reached(first.clock) || !machine->Reached(second.clock)) return cudaErrorNotReady;
    if (!first.time || !second.time || !*first.time || !*second.time)
      return cudaErrorInvalidResourceHandle;
    *milliseconds = std::chrono::duration<float, std::milli>(**second.time - **first.time).count();
    return cudaSuccess;
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  Require(flags == 0, "these flags of cudaStreamWaitEvent are not modelled");
  return RuntimeCall([&](Machine::Access& machine) {
    Merge(reinterpret_cast<Event*>(event)->clock, machine->Find(stream).clock);
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace halfstep::virtual_gpu
