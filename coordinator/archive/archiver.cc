#include "coordinator/archive/archiver.h"

#include <absl/strings/str_replace.h>
#include <absl/time/clock.h>
#include <fmt/format.h>

#include <algorithm>

#include "common/spec/words.h"
#include "common/text.h"

namespace halfstep::coordinator {
namespace {

constexpr int kCopyThreads = 4;
constexpr absl::Duration kMinBackoff = absl::Seconds(1);
constexpr absl::Duration kMaxBackoff = absl::Seconds(30);

std::string FingerprintOf(const v1::Job& job) {
  std::string text = fmt::format("{} {} {}", fmt::join(job.checkpoints(), ","), job.exported_step(),
                                 HasStopped(job.state()));
  for (const v1::ExportedFile& file : job.exported_files()) text += file.xxh3();
  return text + job.checkpoint_time().SerializeAsString();
}

}  // namespace

Archiver::Archiver(std::string root, const Sandbox& sandbox, Executor& disk, Alarm alarm)
    : root_(std::move(root)), sandbox_(sandbox), disk_(disk), alarm_(std::move(alarm)) {
  for (int i = 0; i < kCopyThreads; ++i) threads_.emplace_back([this] { Work(); });
}

Archiver::~Archiver() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  wake_.notify_all();
}

void Archiver::OnSaved(const v1::Job& job, bool is_old) {
  std::string fingerprint = FingerprintOf(job);
  const std::lock_guard lock(mutex_);
  Entry& entry = entries_[job.id()];
  if (std::exchange(entry.fingerprint, fingerprint) == fingerprint) return;
  if (job.checkpoints().empty() && !job.has_exported_step() && entry.state.checkpoints().empty())
    return;
  entry.job = std::make_shared<const v1::Job>(job);
  entry.is_old = is_old;
  entry.owed_since = entry.owed_since.value_or(absl::Now());
  if (!entry.state.pending()) entry.behind_since = absl::Now();
  entry.state.set_pending(true);
  // Someone may be waiting for the last copy.
  if (HasStopped(job.state())) {
    entry.next_try = absl::Now();
    entry.backoff = {};
  }
  wake_.notify_one();
}

void Archiver::Forget(const std::string& job_id) {
  const std::lock_guard lock(mutex_);
  entries_.erase(job_id);
}

Status Archiver::Redact(const Status& status) const {
  constexpr size_t kMaxErrorBytes = 600;
  if (status.ok()) return status;
  const std::string remote = root_.substr(0, root_.rfind(':') + 1);
  const std::string text = remote.find(',') == std::string::npos
                               ? Message(status)
                               : absl::StrReplaceAll(Message(status), {{remote, "REMOTE:"}});
  return {status.code(), Abridge(Printable(text), kMaxErrorBytes)};
}

Status Archiver::Open(const Rclone& rclone, const v1::Job& job, const OpenFolder& open) const {
  Archive archive(rclone, JoinRemote(root_, job.folder()), job, open.folder);
  if (HasCheckpoint(open.folder))
    return open.is_opening ? Redact(archive.CheckIsOwn()) : OkStatus();
  if (!open.may_be_archived) return OkStatus();
  Status restored = Redact(archive.Restore(open.undone));
  if (restored.ok() || absl::IsInvalidArgument(restored)) return restored;
  return Error(restored.code(),
               "the job has no checkpoint here, and cannot read its archive, which may have one; "
               "try again when the store is back: {}",
               Message(restored));
}

v1::ArchiveState Archiver::StateOf(const std::string& job_id) {
  const std::lock_guard lock(mutex_);
  const auto entry = entries_.find(job_id);
  return entry == entries_.end() ? v1::ArchiveState() : entry->second.state;
}

Archiver::Backlog Archiver::MeasureBacklog() {
  Backlog backlog;
  const absl::Time now = absl::Now();
  const std::lock_guard lock(mutex_);
  for (const auto& [id, entry] : entries_) {
    backlog.failing_jobs += entry.state.has_error() ? 1 : 0;
    if (entry.state.pending()) backlog.lag = std::max(backlog.lag, now - entry.behind_since);
  }
  return backlog;
}

Status Archiver::Copy(const v1::Job& job, bool is_old, v1::ArchiveState& state) {
  const Rclone rclone(RcloneScratch(sandbox_), [&] {
    const std::lock_guard lock(mutex_);
    return !stopping_ && entries_.contains(job.id());
  });
  const JobFolder folder{(sandbox_.volume / job.folder()).lexically_normal()};
  for (const Path& entry : folder.entries()) HS_RETURN_IF_ERROR(sandbox_.Locate(entry).status());
  Archive archive(rclone, JoinRemote(root_, job.folder()), job, folder);
  if (!is_old || !archive.IsCurrent()) {
    HS_RETURN_IF_ERROR(
        archive.Sync([&](absl::FunctionRef<Status()> work) { return disk_.Call(work); }));
  }
  state.Clear();
  for (const auto& [step, checksum] : archive.index().checkpoints()) state.add_checkpoints(step);
  std::ranges::sort(*state.mutable_checkpoints());
  state.set_has_model(archive.HasExport());
  return OkStatus();
}

void Archiver::Work() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const auto due = [](const auto& entry) {
      return entry.second.owed_since && !entry.second.is_running ? entry.second.next_try
                                                                 : absl::InfiniteFuture();
    };
    const auto next = std::ranges::min_element(entries_, {}, due);
    if (const absl::Duration wait =
            (next == entries_.end() ? absl::InfiniteFuture() : due(*next)) - absl::Now();
        wait > absl::ZeroDuration()) {
      wake_.wait_for(lock, absl::ToChronoMicroseconds(std::min(wait, absl::Hours(1))));
      continue;
    }
    const Entry taken = next->second;
    next->second.is_running = true;
    next->second.owed_since.reset();
    v1::ArchiveState state = taken.state;
    lock.unlock();
    const Status status = Redact(Copy(*taken.job, taken.is_old, state));
    if (!status.ok() && !absl::IsCancelled(status) && !taken.state.has_error())
      alarm_(taken.job->id(), status);
    lock.lock();
    if (const auto entry = entries_.find(taken.job->id()); entry != entries_.end())
      EndRound(entry->second, std::move(state), status);
  }
}

void Archiver::EndRound(Entry& entry, v1::ArchiveState state, const Status& status) {
  entry.is_running = false;
  entry.backoff =
      status.ok() ? absl::ZeroDuration() : std::clamp(2 * entry.backoff, kMinBackoff, kMaxBackoff);
  // A job that checkpoints very often gets a round each second.
  entry.next_try =
      absl::Now() +
      std::max(entry.backoff, HasStopped(entry.job->state()) ? absl::ZeroDuration() : kMinBackoff);
  if (!status.ok()) {
    state.set_error(Message(status));
    entry.owed_since = entry.behind_since;
  }
  entry.behind_since = entry.owed_since.value_or(absl::Now());
  state.set_pending(entry.owed_since.has_value());
  entry.state = std::move(state);
  if (!entry.owed_since) entry.job.reset();
}

}  // namespace halfstep::coordinator
