// What this machine needs before it can work on a job file: its model, and the right workers.
#pragma once

#include <string>
#include <vector>

#include "common/spec/engines.h"

namespace halfstep::cli {

// The flags of a command that starts workers on this machine.
struct WorkerOptions {
  std::string device = "auto";
  int threads = 0;  // For each worker; 0 for an equal share of the cores.
  bool trusts_remote_code = false;
};

// Returns the engine whose workers to start for a resolved job that has none yet. The native engine
// is asked first, unless the job's keys rule that out.
inline EngineChoice FirstEngineFor(const v1::JobSpec& spec) {
  return EngineByKeys(spec).value_or(EngineChoice{kNativeEngine, ""});
}

// Returns the flags for each of `count` workers of the chosen engine. If the engine is not
// installed, the error gives the reason for the choice and the line that installs the engine.
StatusOr<std::vector<std::string>> WorkerFlags(const EngineChoice& choice,
                                               const WorkerOptions& options, int count);

// Downloads the models that `spec` names on the hub and that the cache lacks, and shows the
// progress. Then the engine of a job does not depend on what was downloaded before. If the
// transformers engine is not installed, this does nothing, and the worker says what is missing.
Status DownloadModels(const v1::JobSpec& spec);

}  // namespace halfstep::cli
