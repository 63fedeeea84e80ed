#pragma once

#include <optional>

#include "cli/commands.h"
#include "cli/local_cluster.h"
#include "common/spec/job_file.h"

namespace halfstep::cli {

// A worker to run probes on: one of a cluster's, or one that it starts when it is first needed.
class Prober {
 public:
  Prober(Connection* cluster, const Arguments& arguments)
      : connection_(cluster), arguments_(arguments) {}

  // The part that is the same for any probe, from the job file that the arguments name.
  StatusOr<v1::Probe> Prepare() const;
  // Likewise, if they name a pretrained model.
  StatusOr<v1::Probe> PrepareForModel() const;
  StatusOr<v1::ProbeResult> Run(const v1::Probe& probe);

 private:
  // The job's paths start beside `file`.
  StatusOr<v1::Probe> ProbeOf(const Path& file, StatusOr<JobFile> job) const;
  Status StartLocally();

  Connection* connection_;
  const Arguments& arguments_;
  std::unique_ptr<LocalCluster> local_;
  std::optional<Connection> own_connection_;
};

}  // namespace halfstep::cli
