#pragma once

#include <absl/time/time.h>

#include <deque>
#include <list>
#include <memory>
#include <mutex>

#include "common/report/history_reader.h"
#include "common/report/run_report.h"
#include "coordinator/web/curves.h"
#include "halfstep/v1/job.pb.h"

namespace halfstep::coordinator {

// All that the page shows of a job's history. It follows the job's history.jsonl, so it never needs
// the core or its database, and reads each line once. Any thread may call.
class JobDigest {
 public:
  // `resume_command` is as for RunReport.
  JobDigest(Path history, std::string resume_command)
      : path_(std::move(history)),
        resume_command_(std::move(resume_command)),
        state_(resume_command_) {}

  const Path& path() const { return path_; }

  // Reads the lines that have been added. A file that was replaced is read from its start.
  void CatchUp();
  // Returns the job's state and progress, as far as its history tells them.
  v1::Job AsJob();
  // Returns the `steps` as Curves::AsJson does.
  std::string CurvesJson(Range steps);
  // Returns the `explain` report, the latest events of note, samples and statistics.
  Json Details();

 private:
  struct State {
    explicit State(const std::string& resume_command) : report(resume_command) {}

    uint64_t inode = 0;
    HistoryCursor cursor;
    Status error;
    v1::Job job;
    Curves curves;
    RunReport report;
    std::deque<v1::Event> notable;
    std::optional<v1::SampleEvent> sample;
    std::optional<v1::StatisticsEvent> statistics;
    // The last answer of CurvesJson, which most open pages ask for.
    std::optional<std::pair<Range, std::string>> last_curves;
  };

  Status Read();
  void Add(const v1::Event& event);

  const Path path_;
  const std::string resume_command_;
  std::mutex mutex_;
  absl::Time read_time_ = absl::InfinitePast();
  State state_;
};

// Keeps the digests that were asked for last. Any thread may call.
class DigestCache {
 public:
  static constexpr size_t kMaxDigests = 64;

  // Returns the digest of the file `history`, which has caught up with it.
  std::shared_ptr<JobDigest> Get(const Path& history, const std::string& resume_command);

 private:
  std::mutex mutex_;
  std::list<std::shared_ptr<JobDigest>> digests_;  // The latest first.
};

}  // namespace halfstep::coordinator
