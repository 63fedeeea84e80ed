#pragma once

#include <string>
#include <vector>

#include "common/files.h"
#include "halfstep/v1/job_spec.pb.h"

namespace halfstep {

// A job as it was read from a file and its overrides.
struct JobFile {
  v1::JobSpec spec;                // Checked, but without defaults.
  std::vector<std::string> notes;  // For the user.
};

// Reads the job file `path` and applies the `--set KEY=VALUE` assignments `overrides`. A job
// without a name takes the file's. Every error is kInvalidArgument.
StatusOr<JobFile> ReadJobFile(const Path& path, const std::vector<std::string>& overrides);

// Parses `text` as a job file and applies `overrides`. A job without a name takes `default_name`.
// One that is `for_probe` needs no steps.
StatusOr<JobFile> ParseJobText(std::string_view text, const std::vector<std::string>& overrides,
                               const std::string& default_name, bool for_probe = false);

// Reads `path` as ReadJobFile does, but for a probe, which needs only a model. So `path` may also
// be a Hugging Face config.json, or a folder that has one.
StatusOr<JobFile> ReadProbeFile(const Path& path, const std::vector<std::string>& overrides);

// Returns a job for `generate` that has only model.pretrained, set to `pretrained`, and
// `overrides`.
StatusOr<JobFile> JobOfModel(const std::string& pretrained,
                             const std::vector<std::string>& overrides);

// Parses the KEY=VALUE `assignments` without a job file. A null or an empty list resets its key.
StatusOr<v1::Amendment> ReadAmendment(const std::vector<std::string>& assignments);

// Makes the relative paths in `spec` absolute, for work on this machine. They start at the folder
// of the job file `file`.
Status AnchorPaths(const Path& file, v1::JobSpec& spec);

}  // namespace halfstep
