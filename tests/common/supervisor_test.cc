#include "common/process/supervisor.h"

#include <absl/time/clock.h>
#include <sys/wait.h>

#include <csignal>

#include "tests/support/status.h"

namespace halfstep {
namespace {

StatusOr<Process> StartSleeper(bool /*is_retry*/) {
  return Process::Start("/bin/sleep", {"600"}, {});
}

void KillAll(Supervisor& supervisor) {
  supervisor.SignalAll(SIGKILL);
  while (supervisor.AnyIsRunning()) absl::SleepFor(absl::Milliseconds(1));
}

TEST(Supervisor, RestartsOnlyTheChildThatExited) {
  Supervisor supervisor;
  testing::Must(supervisor.Add(&StartSleeper));
  testing::Must(supervisor.Add(&StartSleeper));
  const pid_t first = supervisor.pid(0);
  supervisor.Stop(1);

  const Supervisor::Report report = supervisor.Poll();
  ASSERT_EQ(report.restarted.size(), 1);
  EXPECT_EQ(report.restarted[0].child, 1);
  EXPECT_EQ(WTERMSIG(report.restarted[0].wait_status), SIGTERM);
  EXPECT_TRUE(supervisor.IsRunning(1));
  EXPECT_EQ(supervisor.pid(0), first);
}

TEST(Supervisor, ReportsAnExitOnceAndWaitsOutTheBackoff) {
  Supervisor supervisor({.min = absl::Hours(1), .max = absl::Hours(2)});
  testing::Must(supervisor.Add(&StartSleeper));
  KillAll(supervisor);

  const Supervisor::Report report = supervisor.Poll();
  ASSERT_EQ(report.exited.size(), 1);
  EXPECT_EQ(report.exited[0].restart_delay, absl::Hours(1));
  EXPECT_TRUE(supervisor.Poll().exited.empty());
  EXPECT_FALSE(supervisor.IsRunning(0));
}

TEST(Supervisor, ReportsAFailedRestartAndTriesAgainAtTheNextPoll) {
  Supervisor supervisor;
  bool broken = false;
  int retries = 0;
  testing::Must(supervisor.Add([&](bool is_retry) -> StatusOr<Process> {
    retries += is_retry ? 1 : 0;
    if (broken) return Invalid("the port is taken");
    return StartSleeper(is_retry);
  }));
  KillAll(supervisor);

  broken = true;
  EXPECT_THAT(supervisor.Poll().failure, testing::IsRefusedWith("the port is taken"));
  EXPECT_EQ(retries, 4);
  broken = false;
  EXPECT_EQ(supervisor.Poll().restarted.size(), 1);
}

}  // namespace
}  // namespace halfstep
