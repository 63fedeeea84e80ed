#include "coordinator/store/store.h"

#include <array>

#include "coordinator/job/history.h"

namespace halfstep::coordinator {
namespace {

// Each takes the database from the format of its index to the next.
constexpr std::array<const char*, kDatabaseFormatVersion> kMigrations = {
    R"sql(
  CREATE TABLE jobs (
    number INTEGER PRIMARY KEY,
    record BLOB NOT NULL  -- halfstep.store.v1.JobRecord
  );
  CREATE TABLE events (
    job_id TEXT NOT NULL,
    position INTEGER NOT NULL,
    event BLOB NOT NULL,  -- halfstep.v1.Event
    PRIMARY KEY (job_id, position)
  ) WITHOUT ROWID;
  PRAGMA user_version = 1;
)sql",
    R"sql(
  CREATE TABLE bookmarks (
    job_id TEXT PRIMARY KEY,
    bookmark BLOB NOT NULL  -- halfstep.worker.v1.ProgressRecord
  );
  CREATE TABLE cordons (
    id INTEGER PRIMARY KEY CHECK (id = 1),
    cordons BLOB NOT NULL  -- halfstep.store.v1.Cordons
  );
  PRAGMA user_version = 2;
)sql",
    // Records and progress records gained fields that an earlier release would not keep up to date.
    "PRAGMA user_version = 3"};

Status Prepare(Database& database, const Path& path) {
  // Set before the first access, this keeps the write-ahead log's index in this process's memory.
  // SQLite would otherwise map it from a file, which does not work on NFS or Lustre.
  HS_RETURN_IF_ERROR(database.Script("PRAGMA locking_mode = EXCLUSIVE"));
  int64_t version = 0;
  HS_RETURN_IF_ERROR(database.Query("PRAGMA user_version", {}, [&](const Database::Row& row) {
    version = row.Integer(0);
    return OkStatus();
  }));
  if (version < 0 || version > kDatabaseFormatVersion) {
    return Error(StatusCode::kFailedPrecondition,
                 "{} has format {}, but this release reads up to {}; use a later Halfstep",
                 path.string(), version, kDatabaseFormatVersion);
  }
  HS_RETURN_IF_ERROR(database.Script("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL"));
  for (; version < kDatabaseFormatVersion; ++version)
    HS_RETURN_IF_ERROR(database.Transact([&] { return database.Script(kMigrations[version]); }));
  return OkStatus();
}

Status Parse(std::string_view bytes, google::protobuf::Message& message) {
  if (message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) return OkStatus();
  return Error(StatusCode::kInternal, "the database holds a damaged {}", message.GetTypeName());
}

}  // namespace

StatusOr<Store> Store::Open(const Path& state_folder) {
  HS_RETURN_IF_ERROR(MakeFolders(state_folder));
  StatusOr<File> lock = File::Lock(state_folder / "coordinator.lock");
  if (absl::IsAborted(lock.status())) {
    return Error(StatusCode::kAborted,
                 "another coordinator is using {}; stop it, or choose another --state-dir",
                 state_folder.string());
  }
  HS_RETURN_IF_ERROR(lock.status());
  const Path path = state_folder / "coordinator.db";
  HS_ASSIGN_OR_RETURN(Database database, Database::Open(path));
  HS_RETURN_IF_ERROR(Prepare(database, path));
  return Store(*std::move(lock), std::move(database));
}

StatusOr<SavedState> Store::Load() {
  SavedState saved;
  HS_RETURN_IF_ERROR(database_.Query(
      "SELECT record FROM jobs ORDER BY number", {},
      [&](const Database::Row& row) { return Parse(row.Bytes(0), saved.jobs.emplace_back()); }));
  for (store::v1::JobRecord& record : saved.jobs)
    HS_RETURN_IF_ERROR(CatchUp(*record.mutable_job()));
  HS_RETURN_IF_ERROR(
      database_.Query("SELECT job_id, bookmark FROM bookmarks", {}, [&](const Database::Row& row) {
        return Parse(row.Bytes(1), saved.progress_records[std::string(row.Bytes(0))]);
      }));
  HS_RETURN_IF_ERROR(database_.Query(
      "SELECT cordons FROM cordons", {},
      [&](const Database::Row& row) { return Parse(row.Bytes(0), saved.cordons); }));
  return saved;
}

Status Store::CatchUp(v1::Job& job) {
  while (true) {
    HS_ASSIGN_OR_RETURN(const std::vector<v1::Event> events,
                        ReadEvents(job.id(), job.history_size(), 1000));
    if (events.empty()) return OkStatus();
    for (const v1::Event& event : events) ShowEvent(event, job);
  }
}

Status Store::Insert(const Batch& batch) {
  for (const auto& [job_id, event] : batch.events) {
    HS_RETURN_IF_ERROR(
        database_.Execute("INSERT INTO events VALUES (?, ?, ?)",
                          {job_id, event.index(), Database::Blob{event.SerializeAsString()}}));
  }
  for (const auto& [job_id, progress_record] : batch.progress_records) {
    // In place, which touches one page at each step.
    HS_RETURN_IF_ERROR(
        database_.Execute("INSERT INTO bookmarks VALUES (?, ?) ON CONFLICT DO UPDATE SET bookmark "
                          "= excluded.bookmark",
                          {job_id, Database::Blob{progress_record.SerializeAsString()}}));
  }
  for (const auto& [job_id, record] : batch.records) {
    HS_RETURN_IF_ERROR(
        database_.Execute("REPLACE INTO jobs VALUES (?, ?)",
                          {record.number(), Database::Blob{record.SerializeAsString()}}));
    if (!record.deleted()) continue;
    HS_RETURN_IF_ERROR(database_.Execute("DELETE FROM events WHERE job_id = ?", {job_id}));
    HS_RETURN_IF_ERROR(database_.Execute("DELETE FROM bookmarks WHERE job_id = ?", {job_id}));
  }
  if (!batch.cordons) return OkStatus();
  return database_.Execute("REPLACE INTO cordons VALUES (1, ?)",
                           {Database::Blob{batch.cordons->SerializeAsString()}});
}

Status Store::Write(const Batch& batch) {
  if (batch.durable()) HS_RETURN_IF_ERROR(database_.Script("PRAGMA synchronous = FULL"));
  Status status = database_.Transact([&] { return Insert(batch); });
  if (batch.durable()) status.Update(database_.Script("PRAGMA synchronous = NORMAL"));
  return status;
}

StatusOr<std::vector<v1::Event>> Store::ReadEvents(const std::string& job_id, int64_t after_index,
                                                   int64_t max_events) {
  std::vector<v1::Event> events;
  HS_RETURN_IF_ERROR(database_.Query(
      "SELECT event FROM events WHERE job_id = ? AND position > ? ORDER BY position LIMIT ?",
      {job_id, after_index, max_events},
      [&](const Database::Row& row) { return Parse(row.Bytes(0), events.emplace_back()); }));
  return events;
}

}  // namespace halfstep::coordinator
