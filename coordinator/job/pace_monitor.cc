#include "coordinator/job/pace_monitor.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <queue>

namespace halfstep::coordinator {
namespace {

// A worker is slow in an attempt if it takes this many times as long as the median for its work.
constexpr double kSlowdown = 1.5;
// It must also hold the others up by this share of their time and these seconds. One with little
// work has more overhead for each token, and the scheduler alone moves very short passes about.
constexpr double kLeastLagShare = 0.25;
constexpr double kLeastLagSeconds = 0.002;

double OwnSeconds(const worker::v1::Trained& trained) {
  const double seconds = trained.timings().forward_seconds() + trained.timings().backward_seconds();
  return std::isfinite(seconds) && seconds > 0 ? seconds : 0;
}

// In the best measure that the engine has. All of a job's ranks have the same one.
double WorkOf(const worker::v1::Trained& trained) {
  for (const double work :
       {trained.timings().operations(), static_cast<double>(trained.scores().processed_tokens()),
        trained.scores().weight()}) {
    if (std::isfinite(work) && work > 0) return work;
  }
  return 0;
}

// Of two, the lower.
double Median(std::vector<double> values) {
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace

PaceMonitor::Reading PaceMonitor::Observe(std::span<const Member> ranks, Reports reports,
                                          double seconds) {
  Reading reading;
  const int dp_size = ranks.front().parallel.dp_size;
  for (int first = 0; first < std::ssize(ranks); first += dp_size) {
    std::vector<int> working;
    std::vector<double> times;
    std::vector<double> rates;
    for (int rank = first; rank < first + dp_size; ++rank) {
      const worker::v1::Trained& trained = reports[rank].trained();
      if (OwnSeconds(trained) == 0 || WorkOf(trained) == 0) continue;
      working.push_back(rank);
      times.push_back(OwnSeconds(trained));
      rates.push_back(times.back() / WorkOf(trained));
    }
    if (working.size() < 2) continue;
    const double usual_time = Median(times);
    const double usual_rate = Median(rates);
    for (size_t i = 0; i < working.size(); ++i) {
      const double lag = std::clamp(times[i] - usual_time, 0.0, std::max(0.0, seconds));
      if (lag > reading.lag_seconds) {
        reading.lag_seconds = lag;
        reading.slowest_rank = working[i];
      }
      Note(ranks[working[i]], rates[i] / usual_rate, lag > 0 ? lag / seconds : 0,
           lag >= std::max(kLeastLagShare * usual_time, kLeastLagSeconds), reading);
    }
  }
  return reading;
}

void PaceMonitor::Note(const Member& member, double slowdown, double cost, bool holds_up,
                       Reading& reading) {
  const bool is_straggler = stragglers_.contains(member.id);
  const auto [entry, is_new] = paces_.try_emplace(member.id);
  Pace& pace = entry->second;
  if (is_new && is_straggler) pace.slow.set();
  pace.slow <<= 1;
  // One that has been given less work holds nobody up, and is still slow.
  pace.slow[0] = slowdown >= kSlowdown && (holds_up || is_straggler);
  // One long pause must not pass for the worker's pace.
  pace.slowdown = std::lerp(pace.slowdown, std::min(slowdown, 3 * pace.slowdown), 0.1);
  pace.cost = std::lerp(pace.cost, cost, 0.1);
  if (is_straggler ? pace.slow.count() > kWindow / 10 : pace.slow.count() < kWindow * 9 / 10)
    return;
  if (is_straggler) {
    stragglers_.erase(member.id);
  } else {
    stragglers_.insert(member.id);
  }
  v1::StragglerEvent& event = reading.changes.emplace_back();
  event.set_worker(member.name);
  event.set_slowdown(pace.slowdown);
  event.set_cost(pace.cost);
  event.set_action(is_straggler ? "recovered" : "reported");
}

double PaceMonitor::SlowdownOf(WorkerId worker) const {
  const auto pace = paces_.find(worker);
  return pace == paces_.end() ? 1 : pace->second.slowdown;
}

std::vector<int32_t> PaceMonitor::Balance(std::span<const Member> ranks, int64_t slices) const {
  const int dp_size = ranks.front().parallel.dp_size;
  if (stragglers_.empty() || slices <= dp_size) return {};
  std::vector<double> slowdowns(dp_size, 1);
  for (const Member& member : ranks) {
    double& slowdown = slowdowns[member.parallel.dp_rank];
    if (stragglers_.contains(member.id)) slowdown = std::max(slowdown, SlowdownOf(member.id));
  }
  if (std::ranges::max(slowdowns) == 1) return {};
  // Each has one, so that its pace stays known. Every further one goes where it would end soonest.
  std::vector<int32_t> counts(dp_size, 1);
  using Offer = std::pair<double, int>;
  std::priority_queue<Offer, std::vector<Offer>, std::greater<>> offers;
  for (int place = 0; place < dp_size; ++place) offers.emplace(2 * slowdowns[place], place);
  for (int64_t left = slices - dp_size; left > 0; --left) {
    const int place = offers.top().second;
    offers.pop();
    offers.emplace((++counts[place] + 1) * slowdowns[place], place);
  }
  std::partial_sum(counts.begin(), counts.end(), counts.begin());
  return counts;
}

}  // namespace halfstep::coordinator
