// Copies of many files between this machine and the volume.
#pragma once

#include <string>
#include <vector>

#include "cli/rpc/remote_volume.h"
#include "common/spec/json.h"

namespace halfstep::cli {

// Returns whether the argument `path` starts with "volume:".
bool NamesVolume(const std::string& path);
// Returns the argument `path` relative to the volume, without "volume:" or leading slashes.
std::string PathOnVolume(const std::string& path);
// Returns the last name in `path`, even if `path` ends in "/" or "/.".
Path LastName(const Path& path);

// One file, with the path that it has on the volume and the one on this machine.
struct FileTransfer {
  v1::FileInfo remote;
  Path local;
  bool sets_aside = false;  // Whether a download renames another file that is at `local`.
};

// Uploads `items` if `upload` is true, or else downloads them, with progress on standard error.
// Returns the totals "files", "bytes" and "transferred_bytes".
StatusOr<Json> TransferFiles(RemoteVolume& volume, const std::vector<FileTransfer>& items,
                             bool upload);

// Copies the exported model or adapter in the volume's folder `from` into the local folder `to`.
// A file there that is in the way, and is not Halfstep's weights, is renamed.
Status DownloadModel(Connection& connection, const Path& from, const std::string& to);

}  // namespace halfstep::cli
