#pragma once

#include <vector>

#include "coordinator/store/batch.h"
#include "coordinator/store/sqlite.h"

namespace halfstep::coordinator {

inline constexpr int kDatabaseFormatVersion = 3;

// Jobs and their histories, in the state folder's SQLite database. For one thread at a time.
class Store {
 public:
  // Creates what is missing, brings an earlier format up to date, and locks the folder against
  // other coordinators.
  static StatusOr<Store> Open(const Path& state_folder);

  StatusOr<SavedState> Load();

  // A durable batch is synced, and with it all before. Any other survives the death of the process,
  // but not always that of the machine.
  Status Write(const Batch& batch);

  StatusOr<std::vector<v1::Event>> ReadEvents(const std::string& job_id, int64_t after_index,
                                              int64_t most);

 private:
  Store(File lock, Database database) : lock_(std::move(lock)), database_(std::move(database)) {}

  Status Insert(const Batch& batch);
  Status CatchUp(v1::Job& job);

  File lock_;
  Database database_;
};

}  // namespace halfstep::coordinator
