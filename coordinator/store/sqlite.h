#pragma once

#include <absl/functional/function_ref.h>

#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>

#include "common/files.h"

struct sqlite3;
struct sqlite3_stmt;

namespace halfstep::coordinator {

// A SQLite connection, for one thread at a time. Values are always bound, never spliced into SQL.
class Database {
 public:
  // Marks bytes that are to be bound as a BLOB rather than as text.
  struct Blob {
    std::string_view bytes;
  };
  // The value of one `?` in a statement.
  using Value = std::variant<int64_t, std::string_view, Blob>;

  // One row of a result, valid only inside Query's callback. Columns count from 0.
  class Row {
   public:
    explicit Row(sqlite3_stmt* statement) : statement_(statement) {}
    int64_t Integer(int column) const;
    // Returns the text or blob in `column`. The view is valid until the next row.
    std::string_view Bytes(int column) const;

   private:
    sqlite3_stmt* statement_;
  };

  // Opens the database at `path`, creating it if it is missing.
  static StatusOr<Database> Open(const Path& path);

  // Runs any number of statements in `sql`, without caching them.
  Status Script(const char* sql);
  // Runs the one statement `sql` with `values` bound, and calls `on_row` for each row. The
  // statement is prepared once and cached.
  Status Query(const std::string& sql, std::initializer_list<Value> values,
               absl::FunctionRef<Status(const Row&)> on_row);
  // Runs `sql` as Query does, and ignores any rows.
  Status Execute(const std::string& sql, std::initializer_list<Value> values = {});
  // Runs `body` in a transaction: commits if it succeeds, and rolls back otherwise.
  Status Transact(absl::FunctionRef<Status()> body);

 private:
  template <typename T>
  using Handle = std::unique_ptr<T, int (*)(T*)>;

  Database(Path path, sqlite3* connection);
  Status LastError() const;

  Path path_;
  Handle<sqlite3> connection_;
  std::map<std::string, Handle<sqlite3_stmt>> statements_;
};

}  // namespace halfstep::coordinator
