// The keys of a job that say what it starts from: its model, its data and its prompts.
#pragma once

#include <absl/functional/function_ref.h>

#include <filesystem>
#include <string>
#include <vector>

#include "common/status.h"
#include "halfstep/v1/job_spec.pb.h"

namespace halfstep {

// The value of data.tokenizer under which each byte is a token.
inline constexpr std::string_view kByteTokenizer = "bytes";
// What clients put before a path on the cluster's volume.
inline constexpr std::string_view kVolumePrefix = "volume:";
// The value of model.lora.targets, as PEFT has it, for every linear layer but the logits'.
inline constexpr std::string_view kAllLinear = "all-linear";
inline constexpr int kDefaultBeamSize = 5;

// Returns whether a job trains LoRA adapters.
inline bool HasAdapters(const v1::ModelSpec& model) {
  return model.has_lora() || model.has_adapter();
}

// Checks the `model` keys of `spec` and fills in their defaults. Keeps the first error in `status`.
void ResolveModel(v1::JobSpec& spec, Status& status);
// Checks the `data` keys of `spec` and fills in their defaults. Keeps the first error in `status`.
void ResolveData(v1::JobSpec& spec, Status& status);
// Checks the keys of `sample` other than its interval, and fills in their defaults. Keeps the first
// error in `status`, with `prefix` before the key.
void ResolveSample(v1::SampleSpec& sample, const std::string& prefix, int max_prompts,
                   Status& status);

// Calls `visit` with each file, folder or glob that `spec` reads, and its key. `visit` may change
// the path.
void ForEachPath(v1::JobSpec& spec,
                 absl::FunctionRef<void(const std::string& key, std::string& path)> visit);
// Returns the paths and globs of the data in `spec`.
std::vector<std::string> DataPaths(v1::JobSpec spec);

}  // namespace halfstep
