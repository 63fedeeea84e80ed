// What the commands that change a running job share: set, checkpoint, export, pause and cancel.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cli/rpc/connection.h"

namespace halfstep::cli {

// The options of every such command.
struct ControlOptions {
  std::string job;       // An id or a name.
  bool no_wait = false;  // Whether to return as soon as the job has accepted the request.
};

// A request that a job carries out at its next barrier.
struct ControlRequest {
  std::function<StatusOr<v1::Job>(const std::string& id)> send;
  std::function<bool(const v1::Job&)> is_pending;
  v1::WarningKind failure = {};  // The warning that says that the request failed, if any does.
};

// What a ControlRequest led to.
struct ControlResult {
  v1::Job job;
  std::vector<v1::Event> events;  // Since the request, without attempts and statistics.
};

// Sends `request` to the job that `options` names, and waits until the request is no longer
// pending. Returns an error if the request or the job fails.
StatusOr<ControlResult> SendAndAwait(Connection& connection, const ControlOptions& options,
                                     const ControlRequest& request);

// Prints `job` if `json` is true. Otherwise prints its id and `done`, or that the request is
// pending.
void PrintControlResult(const v1::Job& job, const ControlOptions& options, bool json,
                        const std::string& done);

// Describes where `job` stands, as in "paused after step 40".
std::string StateAndStep(const v1::Job& job);

}  // namespace halfstep::cli
