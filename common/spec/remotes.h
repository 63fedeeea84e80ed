// Data and models on rclone remotes, such as "s3:corpora/wiki". The coordinator copies them to the
// volume, and workers read the copies.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "common/files.h"
#include "halfstep/v1/job_spec.pb.h"

namespace halfstep {

// Returns whether `path` begins as an rclone path does, with a name and a colon. The name
// "volume" is Halfstep's own.
bool HasRemoteName(std::string_view path);
// Returns whether `path` is one of `remotes`, or lies under one.
bool IsOnRemotes(std::string_view path, std::span<const std::string> remotes);

// A file, a folder or a glob's matches, to be copied from a remote.
struct RemoteInput {
  std::string source;   // The rclone path. Of a glob, the part before the first wildcard.
  std::string pattern;  // The rest of a glob; otherwise empty.
  Path copy;            // Where `source` goes, in a folder of its own.
};

// Points the paths of `spec` that are on `remotes` at their copies under `folder`, and returns what
// has to be copied there.
std::vector<RemoteInput> LocalizeInputs(v1::JobSpec& spec, std::span<const std::string> remotes,
                                        const Path& folder);

}  // namespace halfstep
