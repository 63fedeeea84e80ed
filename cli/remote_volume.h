#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "cli/connection.h"
#include "halfstep/v1/volume_service.pb.h"

namespace halfstep::cli {

// The cluster's shared volume. A transfer sends only what the other end lacks, and carries on if
// the connection comes back within a minute.
class RemoteVolume {
 public:
  // Gets how many of the file's bytes are in place.
  using Progress = std::function<void(int64_t)>;

  explicit RemoteVolume(Connection& connection) : connection_(connection) {}

  // Empty if nothing is there.
  StatusOr<std::optional<v1::FileInfo>> Stat(const std::string& path);
  StatusOr<bool> HasData(const std::string& pattern);
  StatusOr<std::vector<v1::FileInfo>> List(const std::string& path, bool recursive);
  Status Remove(const std::string& path, bool recursive);

  // These return how many bytes crossed the network.
  StatusOr<int64_t> Upload(const Path& from, const std::string& to, const Progress& progress);
  // With `sets_aside`, a different file that is already at `to` is renamed, and not replaced.
  StatusOr<int64_t> Download(const v1::FileInfo& from, const Path& to, bool sets_aside,
                             const Progress& progress);

 private:
  StatusOr<int64_t> Persist(const std::function<Status(int64_t& moved)>& transfer);
  Status TryUpload(const Path& from, const std::string& to, const Progress& progress,
                   int64_t& moved);
  Status TryDownload(const v1::FileInfo& from, const Path& to, bool sets_aside,
                     const Progress& progress, int64_t& moved);

  Connection& connection_;
};

}  // namespace halfstep::cli
