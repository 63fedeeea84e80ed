#include "tests/virtual_gpu/machine/machine.h"

#include <algorithm>
#include <thread>

#include "tests/virtual_gpu/machine/violation.h"

namespace halfstep::virtual_gpu {
namespace {

int Setting(const char* name, int fallback) {
  return Variable(name).empty() ? fallback : std::stoi(Variable(name));
}

}  // namespace

std::string Variable(const char* name) {
  const char* text = std::getenv(name);
  return text == nullptr ? "" : text;
}

// CUDA C++ Programming Guide, "Technical Specifications per Compute Capability".
size_t Settings::most_shared_bytes() const {
  const std::map<int, size_t> kibibytes = {{70, 96}, {75, 64},  {80, 163},  {86, 99},
                                           {89, 99}, {90, 227}, {100, 227}, {120, 99}};
  if (!kibibytes.contains(capability)) Violate("sm_{} is not modelled", capability);
  return kibibytes.at(capability) << 10;
}

void Merge(const Clock& other, Clock& clock) {
  for (int i = 0; i < kMaxStreams; ++i) clock[i] = std::max(clock[i], other[i]);
}

Machine::Machine()
    : settings{.count = Setting("VIRTUAL_GPU_COUNT", 2),
               .capability = Setting("VIRTUAL_GPU_CAPABILITY", 90),
               .memory_bytes = static_cast<size_t>(Setting("VIRTUAL_GPU_MEMORY_MIB", 256)) << 20,
               .fault_at_launch = Setting("VIRTUAL_GPU_FAULT_AT_LAUNCH", 0),
               .broken = Setting("VIRTUAL_GPU_BROKEN", 0) == 1,
               .full_at = Variable("VIRTUAL_GPU_FULL_AT")} {
  if (Setting("VIRTUAL_GPU_TRAFFIC", 0) == 1) traffic.emplace();
}

// Never destroyed, since libraries call in while the process exits.
Machine::Access::Access()
    : machine_([]() -> Machine& {
        static auto* const machine = new Machine();
        return *machine;
      }()),
      lock_(machine_.mutex_) {}

void Machine::Access::Synchronize() {
  Clock all{};
  for (const Stream& stream : machine_.streams_) {
    if (stream.device == current_device()) Merge(stream.clock, all);
  }
  if (!machine_.Reached(all)) ++machine_.counters.host_waits;
  while (!machine_.Reach(all)) {
    lock_.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    lock_.lock();
  }
}

int& Machine::current_device() {
  thread_local int device = 0;
  return device;
}

size_t Machine::FreeBytes(int device) const {
  const size_t libraries = library_bytes_.contains(device) ? library_bytes_.at(device) : 0;
  return full ? 0 : settings.memory_bytes - memory.used_bytes(device) - libraries;
}

bool Machine::AllocateForLibrary(std::string_view purpose, int device, size_t bytes) {
  if (purpose == settings.full_at && !std::exchange(was_full_, true)) full = true;
  if (bytes > FreeBytes(device)) return false;
  ++counters.allocations;
  library_bytes_[device] += bytes;
  return true;
}

cudaStream_t Machine::CreateStream() {
  auto* const free = std::ranges::find_if(
      streams_, [](const Stream& stream) { return !stream.live && stream.queue.empty(); });
  Require(free != streams_.end(), "more streams than are modelled");
  free->live = true;
  free->device = current_device();
  return reinterpret_cast<cudaStream_t>(free);
}

Stream& Machine::Find(cudaStream_t handle) {
  for (Stream& stream : streams_) {
    if (reinterpret_cast<cudaStream_t>(&stream) == handle && stream.live) return stream;
  }
  Violate("{}", handle == nullptr ? "the default stream is not modelled"
                                  : "a stream is used that does not exist");
}

Stream& Machine::FindCurrent(cudaStream_t handle) {
  // CUDA C++ Programming Guide, "Multi-Device System: Stream and Event Behavior".
  Require(Find(handle).device == current_device(), "a stream is used while another GPU is current");
  return Find(handle);
}

void Machine::Enqueue(cudaStream_t handle, const char* activity, Work work) {
  Stream& stream = Find(handle);
  const auto index = static_cast<uint16_t>(&stream - streams_.data());
  Merge(host_, stream.clock);
  Operation operation{
      .device = stream.device, .actor = {.tick = ++stream.clock[index]}, .clock = stream.clock};
  operation.actor.stream = index;
  stream.asked = false;
  stream.queue.emplace_back(operation,
                            [activity, work = std::move(work)](const Operation& running) {
                              current_activity = activity;
                              const bool ended = work(running);
                              current_activity = current_instruction = nullptr;
                              return ended;
                            });
}

void Machine::Launch(cudaStream_t handle, const char* activity, Work work) {
  if (++counters.launches == settings.fault_at_launch) {
    work = [this](const Operation& /*operation*/) {
      sticky_error = cudaErrorIllegalAddress;
      return true;
    };
  }
  Enqueue(handle, activity, std::move(work));
}

bool Machine::RunNext(Stream& stream) {
  if (stream.queue.empty()) return false;
  const auto& [operation, work] = stream.queue.front();
  Clock before = operation.clock;
  --before[operation.actor.stream];
  if (!Reached(before) || (sticky_error == cudaSuccess && !work(operation))) return false;
  ++done_[operation.actor.stream];
  stream.queue.pop_front();
  return true;
}

bool Machine::Reached(const Clock& clock) const {
  return std::ranges::equal(clock, done_, std::less_equal<>());
}

bool Machine::Reach(const Clock& clock) {
  while (!Reached(clock)) {
    if (std::ranges::none_of(streams_, [this](Stream& stream) { return RunNext(stream); }))
      return false;
  }
  Merge(clock, host_);
  return true;
}

}  // namespace halfstep::virtual_gpu

void ReadVirtualGpuCounters(halfstep::virtual_gpu::Counters* counters) {
  *counters = halfstep::virtual_gpu::Machine::Access()->counters;
}
