#pragma once

#include <CLI/CLI.hpp>

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "cli/rpc/connection.h"
#include "common/process/command_line.h"

namespace halfstep::cli {

// The options that may come before or after a command's name.
struct GlobalOptions {
  std::string coordinator;  // From --coordinator alone, not from the environment.
  Credentials credentials = CredentialsFromEnvironment();
  bool json = false;
};

// Returns whether --coordinator or $HALFSTEP_COORDINATOR names a cluster.
bool NamesCluster(const GlobalOptions& global);
// Connects to the cluster that is named, or else to the default address.
StatusOr<Connection> Connect(const GlobalOptions& global);

// A command that was just added: the parser to add its flags to, and the options that they fill.
template <typename Options>
struct Subcommand {
  CLI::App& app;
  Options& options;
};

// Owns the options of every command, and runs the command that the user chose. The parser points
// into the registry, so the registry must outlive parsing.
class CommandRegistry {
 public:
  explicit CommandRegistry(CLI::App& app) : app_(app) {}
  CommandRegistry(const CommandRegistry&) = delete;
  CommandRegistry& operator=(const CommandRegistry&) = delete;

  // Adds the command `name`, with no flags, which `run` carries out.
  template <typename Options>
  Subcommand<Options> Add(const char* name, const char* help,
                          Status (*run)(const GlobalOptions&, const Options&)) {
    auto options = std::make_shared<Options>();
    actions_[name] = [this, run, options] { return run(global_, *options); };
    return {*app_.add_subcommand(name, help), *options};
  }

  // Adds the command `name`, with the global flags. The command connects before it calls `run`.
  template <typename Options>
  Subcommand<Options> AddRemote(const char* name, const char* help,
                                Status (*run)(Connection&, const GlobalOptions&, const Options&)) {
    auto options = std::make_shared<Options>();
    actions_[name] = [this, run, options]() -> Status {
      HS_ASSIGN_OR_RETURN(Connection connection, Connect(global_));
      return run(connection, global_, *options);
    };
    CLI::App& command = *app_.add_subcommand(name, help);
    AddGlobalFlags(command);
    return {command, *options};
  }

  // Adds --coordinator, --token-file, --ca-file and --json to `command`.
  void AddGlobalFlags(CLI::App& command);
  // Adds --json alone to `command`, described by `help`.
  void AddJsonFlag(CLI::App& command, const char* help);

  // Runs the command `name`, after parsing.
  Status Run(const std::string& name) const { return actions_.at(name)(); }

 private:
  CLI::App& app_;
  GlobalOptions global_;
  std::map<std::string, std::function<Status()>> actions_;
};

}  // namespace halfstep::cli
