#include "coordinator/web/job_digest.h"

#include <absl/time/clock.h>
#include <sys/stat.h>

#include <ranges>

#include "common/report/event_text.h"
#include "coordinator/job/history.h"

namespace halfstep::coordinator {
namespace {

constexpr size_t kMaxNotableEvents = 100;
// However many pages are open, a history is read and drawn only this often.
constexpr absl::Duration kReadInterval = absl::Milliseconds(500);

}  // namespace

void JobDigest::Add(const v1::Event& event) {
  state_.last_curves.reset();
  state_.curves.Add(event);
  state_.report.Add(event);
  v1::Job& job = state_.job;
  ShowEvent(event, job);
  if (event.attempt().verdict() == v1::VERDICT_APPLY) return;
  if (!job.has_submit_time()) *job.mutable_submit_time() = event.time();
  if (event.has_state()) {
    job.set_state(event.state().state());
    job.set_reason(event.state().reason());
  }
  for (const v1::Goodput* time : {&event.state().goodput(), &event.checkpoint().goodput()}) {
    if (time->ByteSizeLong() > 0) *job.mutable_progress()->mutable_goodput() = *time;
  }
  if (event.has_statistics()) {
    state_.statistics = event.statistics();
  } else if (event.has_sample()) {
    state_.sample = event.sample();
  } else {
    state_.notable.push_back(event);
    if (state_.notable.size() > kMaxNotableEvents) state_.notable.pop_front();
  }
}

Status JobDigest::Read() {
  HS_ASSIGN_OR_RETURN(const File file, File::OpenToRead(path_));
  struct stat info{};
  if (fstat(file.descriptor(), &info) != 0) return ErrnoError(path_.string());
  if (info.st_ino != state_.inode || info.st_size < state_.cursor.bytes) {
    state_ = State(resume_command_);
    state_.inode = info.st_ino;
  }
  return ReadHistoryLines(file, state_.cursor, [this](const v1::Event& event) { Add(event); });
}

void JobDigest::CatchUp() {
  const std::lock_guard lock(mutex_);
  if (absl::AbsDuration(absl::Now() - read_time_) < kReadInterval) return;
  const Status error = Read();
  state_.error = error;
  read_time_ = absl::Now();
}

v1::Job JobDigest::AsJob() {
  const std::lock_guard lock(mutex_);
  return state_.job;
}

std::string JobDigest::CurvesJson(Range steps) {
  const std::lock_guard lock(mutex_);
  auto& last = state_.last_curves;
  if (!last || last->first.begin != steps.begin || last->first.end != steps.end)
    last = {steps, state_.curves.AsJson(steps)};
  return last->second;
}

Json JobDigest::Details() {
  const std::lock_guard lock(mutex_);
  Json details = {{"report", state_.report.AsText(/*with_plot=*/false)}, {"events", Json::array()}};
  for (const v1::Event& event : std::views::reverse(state_.notable)) {
    const auto* kind = v1::Event::descriptor()->FindFieldByNumber(event.kind_case());
    details["events"].push_back({{"time", event.time().seconds()},
                                 {"kind", kind == nullptr ? "unknown" : kind->name()},
                                 {"text", EventText(event)}});
  }
  if (state_.sample) details["sample"] = ToJson(*state_.sample);
  if (state_.statistics) details["statistics"] = ToJson(*state_.statistics);
  if (!state_.error.ok()) details["history_error"] = Message(state_.error);
  return details;
}

std::shared_ptr<JobDigest> DigestCache::Get(const Path& history,
                                            const std::string& resume_command) {
  std::unique_lock lock(mutex_);
  const auto found = std::ranges::find(digests_, history,
                                       [](const auto& one) -> const Path& { return one->path(); });
  if (found != digests_.end()) {
    digests_.splice(digests_.begin(), digests_, found);
  } else {
    digests_.push_front(std::make_shared<JobDigest>(history, resume_command));
    if (digests_.size() > kMaxDigests) digests_.pop_back();
  }
  std::shared_ptr<JobDigest> digest = digests_.front();
  lock.unlock();
  digest->CatchUp();
  return digest;
}

}  // namespace halfstep::coordinator
