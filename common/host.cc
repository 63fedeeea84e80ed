#include "common/host.h"

#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <thread>

#include "common/arithmetic.h"

namespace halfstep {
namespace {

// The number after the word `key` in a file, or the file's first word if `key` is empty.
std::optional<int64_t> ReadNumber(const char* path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

}  // namespace

int UsableCores() {
  cpu_set_t allowed;
  int64_t cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : std::thread::hardware_concurrency();
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period) {
    cores = std::min(cores, CeilDiv(quota, period));
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

int64_t AvailableMemoryBytes() {
  int64_t available = std::numeric_limits<int64_t>::max();
  if (const auto kibibytes = ReadNumber("/proc/meminfo", "MemAvailable:")) {
    available = *kibibytes * 1024;
  }
  // A cgroup's file cache counts against its limit but gives way, so only anonymous memory is
  // taken.
  if (const auto limit = ReadNumber("/sys/fs/cgroup/memory.max")) {
    const int64_t taken = ReadNumber("/sys/fs/cgroup/memory.stat", "anon").value_or(0);
    available = std::min(available, *limit - taken);
  }
  return available;
}

void RaiseFileLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

StatusOr<HostBuffer> HostBuffer::Allocate(int64_t bytes) {
  HostBuffer buffer;
  if (bytes == 0) return buffer;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return ErrnoError("cannot allocate host memory");
  madvise(memory, bytes, MADV_HUGEPAGE);
  buffer.memory_.reset(static_cast<std::byte*>(memory),
                       [bytes](std::byte* data) { munmap(data, bytes); });
  buffer.size_ = bytes;
  return buffer;
}

int64_t SecondLevelCacheBytes() {
  static const int64_t reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  return reported > 0 ? reported : 512 << 10;
}

}  // namespace halfstep
