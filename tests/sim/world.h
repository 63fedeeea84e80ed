// What the simulated processes share: time, chance, the volume and the referee.
#pragma once

#include <fmt/format.h>

#include <functional>
#include <map>
#include <optional>
#include <random>
#include <stdexcept>

#include "common/status.h"
#include "tests/sim/referee.h"
#include "tests/sim/volume.h"

namespace halfstep::sim {

// Mistakes that a shell or the protocol could make, to show that the referee would see them.
enum class Bug : uint8_t {
  kNone,
  kAnnouncesBeforeSync,
  kAppliesRepeats,
  kAppliesAnyVerdict,
  kHidesRejoinInfo,
  kAcceptsStaleReports,
  kSnapshotsLiveWeights,
  kCommitsUnwritten,
  kNeverTimesOut,
  kIgnoresDigests,
  kCancelsAtOnce,
  kSavesNoSpikeState,
  kHidesOwnNorms,
  kHidesTimings,
  kMisnamesShard,
  kClaimsNoRoom,
};

class World {
 public:
  World(uint64_t seed, Bug planted, bool traces) : bug(planted), random_(seed), traces_(traces) {}

  absl::Time now() const { return now_; }
  // Events at the same time run in the order in which they were scheduled.
  void At(absl::Time time, std::function<void()> event) { events_.emplace(time, std::move(event)); }
  void After(absl::Duration delay, std::function<void()> event) {
    At(now_ + delay, std::move(event));
  }
  void Step() {
    const auto next = events_.extract(events_.begin());
    now_ = std::max(now_, next.key());
    next.mapped()();
  }

  // Not the standard's distributions, so that a seed means the same with any library.
  int64_t Below(int64_t bound) { return static_cast<int64_t>(random_() % bound); }
  bool Chance(int percent) { return Below(100) < percent; }
  absl::Duration UpTo(absl::Duration most) { return most * Below(1000) / 1000; }
  // Mostly short, and now and then long enough for other things to overtake.
  absl::Duration Latency() { return UpTo(absl::Milliseconds(stormy && Chance(5) ? 300 : 5)); }

  template <typename Text>
  void Trace(Text text) const {
    if (traces_)
      fmt::print("{:9.4f} {}\n", absl::ToDoubleSeconds(now_ - absl::UnixEpoch()), text());
  }

  const Bug bug;
  bool stormy = false;  // Messages are delayed and repeated.
  // Set if one worker is to be slow. It is empty until the first to train as rank 0 takes that
  // part.
  std::optional<std::string> straggler;
  int fewest_shards = 1;  // That a worker has room for.
  Volume volume;
  Referee referee;

 private:
  absl::Time now_ = absl::UnixEpoch();
  std::multimap<absl::Time, std::function<void()>> events_;
  std::mt19937_64 random_;
  const bool traces_;
};

}  // namespace halfstep::sim
