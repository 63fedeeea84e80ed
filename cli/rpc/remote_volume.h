#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "cli/rpc/connection.h"
#include "halfstep/v1/volume_service.pb.h"

namespace halfstep::cli {

// The cluster's shared volume. A transfer sends only what the other end lacks, and carries on if
// the connection comes back within a minute.
class RemoteVolume {
 public:
  // Receives how many of the file's bytes are in place.
  using Progress = std::function<void(int64_t)>;

  // `connection` must outlive the RemoteVolume.
  explicit RemoteVolume(Connection& connection) : connection_(connection) {}

  // Describes what is at `path`, or returns nullopt if nothing is.
  StatusOr<std::optional<v1::FileInfo>> Stat(const std::string& path);
  // Returns whether a job would find data at the path or glob `pattern`, and where the caller may
  // put it.
  StatusOr<v1::FindDataResponse> FindData(const std::string& pattern);
  // Lists the file or folder `path`, and with `recursive` the folders within it too.
  StatusOr<std::vector<v1::FileInfo>> List(const std::string& path, bool recursive);
  // Deletes `path`. With `recursive`, deletes a folder with all that is in it.
  Status Remove(const std::string& path, bool recursive);

  // Copies the local file `from` to `to` on the volume. Returns how many bytes crossed the network.
  StatusOr<int64_t> Upload(const Path& from, const std::string& to, const Progress& progress);
  // Copies `from` on the volume to the local file `to`. Returns how many bytes crossed the network.
  // With `sets_aside`, a different file that is already at `to` is renamed, and not replaced.
  StatusOr<int64_t> Download(const v1::FileInfo& from, const Path& to, bool sets_aside,
                             const Progress& progress);

 private:
  StatusOr<int64_t> RetryTransfer(const std::function<Status(int64_t& moved)>& transfer);
  Status TryUpload(const Path& from, const std::string& to, const Progress& progress,
                   int64_t& moved);
  Status TryDownload(const v1::FileInfo& from, const Path& to, bool sets_aside,
                     const Progress& progress, int64_t& moved);

  Connection& connection_;
};

}  // namespace halfstep::cli
