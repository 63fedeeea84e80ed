#pragma once

#include <algorithm>

#include "coordinator/job/history.h"
#include "coordinator/store/batch.h"

namespace halfstep::coordinator {

// The database, as a log in memory whose unsynced end can be lost.
class MemoryStore {
 public:
  void Write(Batch batch, bool sync) {
    if (!batch.empty()) log_.push_back(std::move(batch));
    if (sync) synced_ = log_.size();
  }

  size_t unsynced() const { return log_.size() - synced_; }
  void Lose(size_t batches) { log_.resize(log_.size() - batches); }

  SavedState Load() const {
    SavedState saved;
    std::map<int64_t, const store::v1::JobRecord*> records;
    for (const Batch& batch : log_) {
      for (const auto& [id, record] : batch.records) records[record.number()] = &record;
      for (const auto& [id, progress_record] : batch.progress_records)
        saved.progress_records[id] = progress_record;
      saved.cordons = batch.cordons.value_or(saved.cordons);
    }
    for (const auto& [number, record] : records) {
      v1::Job& job = *saved.jobs.emplace_back(*record).mutable_job();
      if (record->deleted()) continue;
      for (const v1::Event* event : History(job.id())) {
        if (event->index() > job.history_size()) ShowEvent(*event, job);
      }
    }
    return saved;
  }

  std::vector<const v1::Event*> History(const std::string& job_id) const {
    std::vector<const v1::Event*> history;
    for (const Batch& batch : log_) {
      for (const AppendEvent& appended : batch.events) {
        if (appended.job_id == job_id) history.push_back(&appended.event);
      }
    }
    return history;
  }

 private:
  std::vector<Batch> log_;
  size_t synced_ = 0;
};

}  // namespace halfstep::coordinator
