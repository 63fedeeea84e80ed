#pragma once

#include <absl/time/time.h>

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "common/executor.h"
#include "common/sandbox.h"
#include "coordinator/archive/archive.h"
#include "coordinator/effects.h"

namespace halfstep::coordinator {

// Keeps every job's archive up to date, on threads of its own, and tries again after a failure. Any
// thread may call, and only Open waits for the store.
class Archiver {
 public:
  // Told when the archiving of a job begins to fail.
  using Alarm = std::function<void(const std::string& job_id, const Status& why)>;
  // How far behind the archive is, over all jobs.
  struct Backlog {
    int64_t failing_jobs = 0;
    absl::Duration lag;  // Since the oldest change that has not been copied.
  };

  // A job's archive is at its folder's path under `root`, an rclone path. `disk` is the thread that
  // commits files. It and `sandbox` must outlive this.
  Archiver(std::string root, const Sandbox& sandbox, Executor& disk, Alarm alarm);
  ~Archiver();

  // Notes that the record of `job` was saved. With `is_old` it is only being loaded, and the store
  // is not asked about a job whose folder says that all has been copied.
  void OnSaved(const v1::Job& job, bool is_old = false);
  // Stops archiving a job that was deleted. Its archive stays.
  void Forget(const std::string& job_id);

  // Checks or restores the archive of `job`, as `open` asks, before the folder is read.
  Status Open(const Rclone& rclone, const v1::Job& job, const OpenFolder& open) const;

  // Returns where the archiving of `job_id` stands.
  v1::ArchiveState StateOf(const std::string& job_id);
  Backlog MeasureBacklog();

 private:
  struct Entry {
    std::shared_ptr<const v1::Job> job;  // Null once it is copied and no round is owed.
    std::string fingerprint;             // Changes with all that calls for a round.
    v1::ArchiveState state;
    std::optional<absl::Time> owed_since;  // Set while a round has yet to begin.
    absl::Time behind_since;
    absl::Time next_try;
    absl::Duration backoff;
    bool is_old = false;
    bool is_running = false;
  };

  void Work();
  // Runs one round for `job`, and fills in `state`.
  Status Copy(const v1::Job& job, bool is_old, v1::ArchiveState& state);
  static void EndRound(Entry& entry, v1::ArchiveState state, const Status& status);
  // Keeps the archive's location, which may hold a secret, out of `status`.
  Status Redact(const Status& status) const;

  const std::string root_;
  const Sandbox& sandbox_;
  Executor& disk_;
  const Alarm alarm_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::map<std::string, Entry> entries_;
  bool stopping_ = false;
  std::vector<std::jthread> threads_;
};

// Returns the folder for rclone's output.
inline Path RcloneScratch(const Sandbox& sandbox) { return sandbox.state_folder / "rclone"; }

}  // namespace halfstep::coordinator
