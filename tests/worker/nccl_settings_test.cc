#include "worker/collectives/nccl_settings.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <array>

#include "tests/support/status.h"

namespace halfstep::testing {
namespace {

// Makes get_mempolicy end with this error number, as a container's seccomp profile does, or with 0.
void AnswerMemoryPolicyWith(uint32_t error) {
  std::array<sock_filter, 4> filter = {
      {{BPF_LD | BPF_W | BPF_ABS, 0, 0, offsetof(seccomp_data, nr)},
       {BPF_JMP | BPF_JEQ | BPF_K, 0, 1, SYS_get_mempolicy},
       {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ERRNO | error},
       {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW}}};
  const sock_fprog program{filter.size(), filter.data()};
  HS_CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
           prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
}

void PrintDefaultsAndExit(uint32_t error) {
  clearenv();
  setenv("NCCL_RUNTIME_CONNECT", "1", 1);
  AnswerMemoryPolicyWith(error);
  SetNcclDefaults();
  for (char** variable = environ; *variable != nullptr; ++variable)
    std::fprintf(stderr, "%s;", *variable);
  std::_Exit(0);
}

TEST(NcclSettingsDeathTest, KeepTheUsersValuesAndAvoidCuMemWhereSeccompBlocksIt) {
  EXPECT_EXIT(PrintDefaultsAndExit(0), ::testing::ExitedWithCode(0),
              "^NCCL_RUNTIME_CONNECT=1;NCCL_LAUNCH_ORDER_IMPLICIT=1;$");
  EXPECT_EXIT(PrintDefaultsAndExit(EPERM), ::testing::ExitedWithCode(0),
              ";NCCL_CUMEM_HOST_ENABLE=0;$");
}

TEST(NcclSettings, RefuseAVersionThatCannotOrderTwoCommunicators) {
  Must(CheckNcclVersion(22602));
  EXPECT_THAT(CheckNcclVersion(22501),
              FailsWith(StatusCode::kFailedPrecondition, "NCCL 2.25.1 is too old"));
}

}  // namespace
}  // namespace halfstep::testing
