#pragma once

#include <map>
#include <optional>
#include <vector>

#include "coordinator/effects.h"

namespace halfstep::coordinator {

// Writes that succeed or fail together. Maps are by job, and hold only the latest.
struct Batch {
  std::vector<AppendEvent> events;
  std::map<std::string, worker::v1::ProgressRecord> progress_records;
  std::map<std::string, store::v1::JobRecord> records;
  std::optional<store::v1::Cordons> cordons;

  // Returns whether the batch must be on disk before any later effect is carried out.
  bool durable() const { return !records.empty() || cordons.has_value(); }
  bool empty() const { return events.empty() && progress_records.empty() && !durable(); }

  // Moves `effect` into the batch and returns true if it is a write; otherwise leaves it alone.
  bool Take(Effect& effect) {
    if (auto* append = std::get_if<AppendEvent>(&effect)) {
      events.push_back(std::move(*append));
    } else if (auto* mark = std::get_if<SaveProgress>(&effect)) {
      progress_records[mark->job_id] = std::move(mark->progress_record);
    } else if (auto* save = std::get_if<SaveJob>(&effect)) {
      records[save->record.job().id()].Swap(&save->record);
    } else if (auto* list = std::get_if<SaveCordons>(&effect)) {
      cordons = std::move(list->cordons);
    } else {
      return false;
    }
    return true;
  }
};

}  // namespace halfstep::coordinator
