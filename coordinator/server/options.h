// The coordinator's command line.
#pragma once

#include <CLI/CLI.hpp>

#include <optional>
#include <string>
#include <vector>

#include "common/process/address.h"
#include "coordinator/cluster/cluster.h"
#include "coordinator/server/certificate.h"

namespace halfstep::coordinator {

struct Options {
  std::string listen = kDefaultCoordinator;
  std::string metrics = "127.0.0.1:7421";
  std::string web = "127.0.0.1:0";
  std::vector<std::string> web_hosts;
  std::string state_folder = "halfstep-state";
  std::string volume = ".";
  std::string archive;
  std::string ready_file;
  TlsFiles tls;
  std::string token_folder;
  std::vector<std::string> data_roots;
  std::vector<std::string> data_remotes;
  std::vector<std::string> owner_workers;  // Each as NAME=N.
  std::vector<std::string> owner_priorities;
  std::optional<double> rate_limit;
  double drain_seconds = 600;
  bool insecure = false;
  bool group_writable = false;
  double heartbeat_seconds = absl::ToDoubleSeconds(Timeouts().heartbeat);
  double reconnect_seconds = absl::ToDoubleSeconds(Timeouts().reconnect);
};

// Adds the flags that fill `options` to `app`.
void AddFlags(CLI::App& app, Options& options);

// Returns where `options` let jobs read and write. Refuses options under which jobs could read a
// secret.
StatusOr<Sandbox> SandboxFor(const Options& options);
// Returns the limits that `options` put on owners.
StatusOr<OwnerLimits> LimitsFor(const Options& options);
// Parses `text`, the address of a service. Refuses one beyond loopback that `options` do not guard.
StatusOr<Address> ParseGuarded(const Options& options, const std::string& text);

}  // namespace halfstep::coordinator
