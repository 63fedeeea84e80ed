// The Kubernetes Job that `halfstep manifest` prints.
#pragma once

#include <string>
#include <vector>

#include "common/spec/json.h"

namespace halfstep::cli {

// What a batch Job is made of. A name that is empty is that which the chart gives for `release`.
struct BatchJob {
  std::string name;
  std::string image;
  int workers = 1;
  std::string device = "cuda";
  std::string cpu = "2";
  std::string memory = "8Gi";
  std::string queue;  // Kueue's.
  std::string release = "halfstep";
  std::string coordinator;
  std::string claim;
  std::string tls_secret;
  std::string token_secret;
  std::string owner;  // Whose token the pods get; the plain submitter's if it is empty.
  bool is_insecure = false;
};

// Escapes `text` for a container's command or variable, in which Kubernetes expands $(NAME).
std::string Unexpanded(const std::string& text);

// Returns a Job whose pods each run `command` as a worker of `job`. Kubernetes expands the command,
// in which $(HALFSTEP_NAME), $(HALFSTEP_ADVERTISE_HOST) and $(NODE_NAME) are the pod's own.
Json BatchJobManifest(const BatchJob& job, const std::vector<std::string>& command);

}  // namespace halfstep::cli
