#pragma once

#include <string>
#include <vector>

#include "common/files.h"
#include "halfstep/v1/job_spec.pb.h"

namespace halfstep {

struct JobFile {
  v1::JobSpec spec;                // Checked, but without defaults.
  std::vector<std::string> notes;  // For the user.
};

// Reads a job file and applies `--set KEY=VALUE` overrides to it. A job without a name takes the
// file's. Every error is kInvalidArgument.
StatusOr<JobFile> ReadJobFile(const Path& path, const std::vector<std::string>& overrides);

// Likewise, from the file's text.
StatusOr<JobFile> ParseJobText(std::string_view text, const std::vector<std::string>& overrides,
                               const std::string& default_name);

// Likewise for a probe, which needs only a model. So it may also be a Hugging Face config.json, or
// a folder that has one.
StatusOr<JobFile> ReadProbeFile(const Path& path, const std::vector<std::string>& overrides);

// A job that has only a model.pretrained, for `generate`.
StatusOr<JobFile> JobOfModel(const std::string& pretrained,
                             const std::vector<std::string>& overrides);

// Reads KEY=VALUE assignments on their own. A null or an empty list resets its key.
StatusOr<v1::Amendment> ReadAmendment(const std::vector<std::string>& assignments);

// Makes the job's relative paths absolute, for work on this machine. They start beside its file.
Status AnchorPaths(const Path& file, v1::JobSpec& spec);

}  // namespace halfstep
