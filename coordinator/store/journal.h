#pragma once

#include <map>
#include <optional>

#include "coordinator/cluster/cluster.h"
#include "coordinator/store/history_file.h"
#include "coordinator/store/store.h"
#include "coordinator/store/tensorboard_file.h"

namespace halfstep::coordinator {

// Gathers the core's writes into as few transactions as their order allows, and copies the events
// to each job's history.jsonl and to TensorBoard. For one thread at a time.
//
// While the disk refuses them, writes that need not be durable wait in memory. If one that must be
// fails, the process ends, since to go on would be to announce what a restart would forget.
class Journal {
 public:
  // `sandbox` must outlive the journal.
  Journal(Store store, const Sandbox& sandbox) : store_(std::move(store)), sandbox_(sandbox) {}

  // Returns the pending writes, for the caller to add to.
  Batch& batch() { return batch_; }
  // Writes the pending batch, and copies its events to the files of the jobs in `cluster`. After a
  // failure, Flush does nothing until Retry succeeds, unless the batch is durable.
  void Flush(const Cluster& cluster);
  // Writes the pending batch as Flush does, even after a failure.
  void Retry(const Cluster& cluster);

  // Returns up to `max_events` events of `job_id` after `after_index`, including unwritten ones.
  StatusOr<std::vector<v1::Event>> ReadEvents(const std::string& job_id, int64_t after_index,
                                              int64_t max_events);

 private:
  struct Copies {
    HistoryFile history;
    std::optional<TensorBoardFile> scalars;
  };

  Status Mirror(const v1::Job& job, const v1::Event& event);

  Store store_;
  const Sandbox& sandbox_;
  Batch batch_;
  bool failing_ = false;
  // By job. An empty one could not be written, and is tried again at the next event of note.
  std::map<std::string, std::optional<Copies>> histories_;
};

}  // namespace halfstep::coordinator
