#include "coordinator/server/job_board.h"

#include <absl/time/clock.h>

#include <unordered_map>

#include "common/spec/words.h"

namespace halfstep::coordinator {

std::shared_ptr<const Overview> JobBoard::Read() {
  std::unique_lock lock(mutex_);
  if (absl::AbsDuration(absl::Now() - time_) > absl::Seconds(1)) {
    is_wanted_ = true;
    published_.wait_for(lock, std::chrono::milliseconds(500), [&] { return !is_wanted_; });
  }
  return overview_;
}

void JobBoard::Invalidate() {
  const std::lock_guard lock(mutex_);
  time_ = absl::InfinitePast();
}

void JobBoard::Publish(const Cluster& cluster, absl::FunctionRef<void(v1::Job&)> complete) {
  const std::lock_guard lock(mutex_);
  if (!is_wanted_) return;
  // A job that has ended changes only with its history, or while its archive catches up.
  std::unordered_map<std::string_view, std::shared_ptr<const v1::Job>> settled;
  for (const auto& job : overview_->jobs) {
    if (HasEnded(job->state()) && !job->archive().pending()) settled[job->id()] = job;
  }
  auto next = std::make_shared<Overview>(Overview{.workers = cluster.ListWorkers()});
  for (const v1::Job* job : cluster.jobs().AllJobs()) {
    const auto old = settled.find(job->id());
    if (old != settled.end() && old->second->history_size() == job->history_size()) {
      next->jobs.push_back(old->second);
      continue;
    }
    auto copy = std::make_shared<v1::Job>(*job);
    complete(*copy);
    next->jobs.push_back(std::move(copy));
  }
  overview_ = std::move(next);
  time_ = absl::Now();
  is_wanted_ = false;
  published_.notify_all();
}

}  // namespace halfstep::coordinator
