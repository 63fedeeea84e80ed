// Trains a job on this machine, from the start of its daemons to their end.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/local/local_engine.h"

namespace halfstep::cli {

// The flags of `halfstep run`.
struct RunOptions {
  std::string job;  // A job file or a script.
  std::vector<std::string> script_arguments;
  std::string mailbox;  // As in ScriptOptions.
  std::vector<std::string> overrides;
  std::string folder;
  int workers = 1;
  WorkerOptions worker;
  std::optional<int64_t> from_step;
  std::string archive;
  double archive_seconds = 600;  // How long to wait for the last copy.
  std::vector<std::string> data_remotes;
};

// Prints the job's progress, or with `json` its events. Returns kCancelled if a signal stopped it.
Status RunLocally(const RunOptions& options, bool json);

}  // namespace halfstep::cli
