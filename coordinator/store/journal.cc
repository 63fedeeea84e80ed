#include "coordinator/store/journal.h"

#include <cstdlib>

#include "common/process/log.h"
#include "coordinator/store/volume.h"

namespace halfstep::coordinator {
namespace {

constexpr size_t kMaxUnwrittenEvents = 200'000;

}  // namespace

void Journal::Flush(const Cluster& cluster) {
  if (!failing_ || batch_.durable()) Retry(cluster);
}

void Journal::Retry(const Cluster& cluster) {
  if (batch_.empty()) return;
  if (const Status status = store_.Write(batch_); !status.ok()) {
    if (batch_.durable() || batch_.events.size() > kMaxUnwrittenEvents) {
      Log(Severity::kError, "stopping, because the state cannot be saved: {}", Message(status));
      std::_Exit(1);
    }
    if (!std::exchange(failing_, true))
      Log(Severity::kWarning, "keeping histories in memory until they can be saved: {}",
          Message(status));
    return;
  }
  failing_ = false;
  for (const Batch written = std::exchange(batch_, {});
       const auto& [job_id, event] : written.events) {
    if (const auto record = written.records.find(job_id);
        record != written.records.end() && record->second.deleted())
      continue;
    const v1::Job& job = **cluster.jobs().Get(job_id);
    if (const Status status = Mirror(job, event); !status.ok()) {
      histories_[job_id].reset();
      Log(Severity::kWarning, "{}: {}", job_id, Message(status));
    }
    // Only jobs that are at work hold a file open.
    if (job.workers().empty() && event.index() == job.history_size()) histories_.erase(job_id);
  }
}

Status Journal::Mirror(const v1::Job& job, const v1::Event& event) {
  const auto [entry, is_new] = histories_.try_emplace(job.id());
  std::optional<Copies>& copies = entry->second;
  if (!copies && !is_new && event.has_attempt()) return OkStatus();
  const auto folder = [&] { return JobFolder{sandbox_.volume / job.folder()}; };
  if (!copies) {
    HS_RETURN_IF_ERROR(CheckWritable(sandbox_, folder()));
    HS_ASSIGN_OR_RETURN(HistoryFile history,
                        HistoryFile::Open(folder().history(), store_, job.id(), event.index() - 1));
    copies = Copies{std::move(history)};
  }
  HS_RETURN_IF_ERROR(copies->history.Append(event));
  if (!TensorBoardFile::Shows(event)) return OkStatus();
  if (!copies->scalars) {
    HS_ASSIGN_OR_RETURN(copies->scalars, TensorBoardFile::Create(folder().tensorboard(), event));
  }
  return copies->scalars->Append(event);
}

StatusOr<std::vector<v1::Event>> Journal::ReadEvents(const std::string& job_id, int64_t after_index,
                                                     int64_t max_events) {
  HS_ASSIGN_OR_RETURN(std::vector<v1::Event> events,
                      store_.ReadEvents(job_id, after_index, max_events));
  for (const AppendEvent& unwritten : batch_.events) {
    if (std::ssize(events) >= max_events) break;
    if (unwritten.job_id == job_id && unwritten.event.index() > after_index)
      events.push_back(unwritten.event);
  }
  return events;
}

}  // namespace halfstep::coordinator
