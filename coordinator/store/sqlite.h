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
  struct Blob {
    std::string_view bytes;
  };
  using Value = std::variant<int64_t, std::string_view, Blob>;

  class Row {
   public:
    explicit Row(sqlite3_stmt* statement) : statement_(statement) {}
    int64_t Integer(int column) const;
    // Good until the next row.
    std::string_view Bytes(int column) const;

   private:
    sqlite3_stmt* statement_;
  };

  static StatusOr<Database> Open(const Path& path);

  // Any number of statements, which are not cached.
  Status Script(const char* sql);
  // One statement, prepared once.
  Status Query(const std::string& sql, std::initializer_list<Value> values,
               absl::FunctionRef<Status(const Row&)> on_row);
  Status Execute(const std::string& sql, std::initializer_list<Value> values = {});
  // Commits if `body` succeeds, and rolls back otherwise.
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
