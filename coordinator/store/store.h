#pragma once

#include <vector>

#include "coordinator/store/batch.h"
#include "coordinator/store/sqlite.h"

namespace halfstep::coordinator {

// The format that this release writes, kept in SQLite's user_version. A later one is refused.
inline constexpr int kDatabaseFormatVersion = 3;

// Jobs and their histories, in the state folder's SQLite database. For one thread at a time.
class Store {
 public:
  // Creates what is missing, brings an earlier format up to date, and locks the folder against
  // other coordinators.
  static StatusOr<Store> Open(const Path& state_folder);

  // Reads every job, brought up to date with its events, and the progress records and cordons.
  StatusOr<SavedState> Load();

  // Writes `batch` in one transaction. A durable batch is synced, and with it all before. Any other
  // survives the death of the process, but not always that of the machine.
  Status Write(const Batch& batch);

  // Returns up to `max_events` events of `job_id` after `after_index`, oldest first.
  StatusOr<std::vector<v1::Event>> ReadEvents(const std::string& job_id, int64_t after_index,
                                              int64_t max_events);

 private:
  Store(File lock, Database database) : lock_(std::move(lock)), database_(std::move(database)) {}

  Status Insert(const Batch& batch);
  Status CatchUp(v1::Job& job);

  File lock_;
  Database database_;
};

}  // namespace halfstep::coordinator
