// The keys of a job that say what it starts from: its model, its data and its prompts.
#pragma once

#include <absl/functional/function_ref.h>

#include <string>
#include <vector>

#include "common/status.h"
#include "halfstep/v1/job_spec.pb.h"

namespace halfstep {

inline constexpr std::string_view kByteTokenizer = "bytes";
// What clients put before a path on the cluster's volume.
inline constexpr std::string_view kVolumePrefix = "volume:";
inline constexpr int kDefaultBeamSize = 5;

// Parts of ResolveSpec. They keep the first fault in `status`.
void ResolveModel(v1::JobSpec& spec, Status& status);
void ResolveData(v1::JobSpec& spec, Status& status);
// Of the keys that are not about when. `prefix` comes before them in errors.
void ResolveSample(v1::SampleSpec& sample, const std::string& prefix, int most_prompts,
                   Status& status);

// Visits each file, folder or glob that a job reads, with its key.
void ForEachPath(v1::JobSpec& spec,
                 absl::FunctionRef<void(const std::string& key, std::string& path)> visit);
std::vector<std::string> DataPaths(v1::JobSpec spec);

// Whether model.pretrained could be a name on the Hugging Face hub, as "gpt2" or "owner/model".
bool IsHubName(std::string_view name);

}  // namespace halfstep
