#include "coordinator/store/sqlite.h"

#include <absl/cleanup/cleanup.h>
#include <sqlite3.h>

#include "common/overloaded.h"

namespace halfstep::coordinator {
namespace {

int Bind(sqlite3_stmt* statement, int index, const Database::Value& value) {
  return std::visit(
      Overloaded{[&](int64_t number) { return sqlite3_bind_int64(statement, index, number); },
                 [&](std::string_view text) {
                   return sqlite3_bind_text64(statement, index, text.data(), text.size(),
                                              SQLITE_STATIC, SQLITE_UTF8);
                 },
                 [&](Database::Blob blob) {
                   return sqlite3_bind_blob64(statement, index, blob.bytes.data(),
                                              blob.bytes.size(), SQLITE_STATIC);
                 }},
      value);
}

}  // namespace

int64_t Database::Row::Integer(int column) const {
  return sqlite3_column_int64(statement_, column);
}

std::string_view Database::Row::Bytes(int column) const {
  const auto* bytes = static_cast<const char*>(sqlite3_column_blob(statement_, column));
  return {bytes, static_cast<size_t>(sqlite3_column_bytes(statement_, column))};
}

Database::Database(Path path, sqlite3* connection)
    : path_(std::move(path)), connection_(connection, &sqlite3_close_v2) {}

StatusOr<Database> Database::Open(const Path& path) {
  sqlite3* connection = nullptr;
  const int result = sqlite3_open(path.c_str(), &connection);
  Database database(path, connection);
  if (result != SQLITE_OK) return database.LastError();
  // The sqlite3 shell may have the file open for a moment when a coordinator starts.
  sqlite3_busy_timeout(connection, 5000);
  return database;
}

Status Database::LastError() const {
  return Error(StatusCode::kInternal, "{}: {}", path_.string(), sqlite3_errmsg(connection_.get()));
}

Status Database::Script(const char* sql) {
  return sqlite3_exec(connection_.get(), sql, nullptr, nullptr, nullptr) == SQLITE_OK ? OkStatus()
                                                                                      : LastError();
}

Status Database::Query(const std::string& sql, std::initializer_list<Value> values,
                       absl::FunctionRef<Status(const Row&)> on_row) {
  if (!statements_.contains(sql)) {
    sqlite3_stmt* prepared = nullptr;
    if (sqlite3_prepare_v2(connection_.get(), sql.c_str(), -1, &prepared, nullptr) != SQLITE_OK)
      return LastError();
    statements_.try_emplace(sql, prepared, &sqlite3_finalize);
  }
  sqlite3_stmt* statement = statements_.at(sql).get();
  const absl::Cleanup reset = [statement] { sqlite3_reset(statement); };
  int index = 0;
  for (const Value& value : values) {
    if (Bind(statement, ++index, value) != SQLITE_OK) return LastError();
  }
  for (int result = sqlite3_step(statement); result != SQLITE_DONE;
       result = sqlite3_step(statement)) {
    if (result != SQLITE_ROW) return LastError();
    HS_RETURN_IF_ERROR(on_row(Row(statement)));
  }
  return OkStatus();
}

Status Database::Execute(const std::string& sql, std::initializer_list<Value> values) {
  return Query(sql, values, [](const Row& /*row*/) { return OkStatus(); });
}

Status Database::Transact(absl::FunctionRef<Status()> body) {
  HS_RETURN_IF_ERROR(Execute("BEGIN IMMEDIATE"));
  Status status = body();
  if (status.ok()) status = Execute("COMMIT");
  if (!status.ok()) Execute("ROLLBACK").IgnoreError();  // SQLite may have done so itself.
  return status;
}

}  // namespace halfstep::coordinator
