#include "worker/collectives/nccl_settings.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>

namespace halfstep {
namespace {

// The first that has NCCL_LAUNCH_ORDER_IMPLICIT.
constexpr int kMinNcclVersion = 22602;

void SetDefault(const char* name, const char* value) { setenv(name, value, /*replace=*/0); }

}  // namespace

std::string NcclVersionText(int version) {
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

Status CheckNcclVersion(int version) {
  if (version >= kMinNcclVersion) return OkStatus();
  return Error(StatusCode::kFailedPrecondition, "NCCL {} is too old; install {} or later",
               NcclVersionText(version), NcclVersionText(kMinNcclVersion));
}

void SetNcclDefaults() {
  // NCCL would otherwise allocate its buffers at the first collective, in the middle of a backward
  // pass, when memory is at its fullest.
  SetDefault("NCCL_RUNTIME_CONNECT", "0");
  // A pipeline stage has two communicators at work at once. Without an order between their kernels,
  // they can deadlock.
  SetDefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1");
  // NCCL's cuMem host memory needs this call, which a container's default seccomp profile blocks.
  // Not every version notices. This makes it use /dev/shm instead.
  if (syscall(SYS_get_mempolicy, nullptr, nullptr, 0, nullptr, 0) != 0)
    SetDefault("NCCL_CUMEM_HOST_ENABLE", "0");
}

}  // namespace halfstep
