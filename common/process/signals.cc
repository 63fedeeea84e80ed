#include "common/process/signals.h"

#include <csignal>

namespace halfstep {
namespace {

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2, SIGXCPU, SIGALRM, SIGPWR})
    sigaddset(&signals, number);
  // `nohup` ignores SIGHUP, but a blocked signal is queued even so.
  struct sigaction hangup{};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaddset(&signals, SIGHUP);
  return signals;
}

}  // namespace

void CatchStopSignals() {
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

int AwaitStopSignal(absl::Duration timeout) {
  const sigset_t signals = StopSignals();
  const timespec limit = absl::ToTimespec(timeout);
  return std::max(0, sigtimedwait(&signals, nullptr, &limit));
}

void StopRequest::Await(absl::Duration timeout) {
  constexpr absl::Duration kSettlingTime = absl::Milliseconds(400);
  const absl::Duration left = time_ + kSettlingTime - absl::Now();
  const int number =
      AwaitStopSignal(settled_ ? timeout : std::clamp(left, absl::ZeroDuration(), timeout));
  if (number != 0) Make();
  demands_ |= settled_ && number == SIGINT;
  // Only once no signal is left from that time, however long this process was kept from running.
  settled_ |= number == 0 && absl::Now() >= time_ + kSettlingTime;
}

}  // namespace halfstep
