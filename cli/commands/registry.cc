#include "cli/commands/registry.h"

#include <cstdlib>

namespace halfstep::cli {
namespace {

std::string NamedCoordinator(const GlobalOptions& global) {
  const char* variable = std::getenv("HALFSTEP_COORDINATOR");
  return global.coordinator.empty() && variable != nullptr ? variable : global.coordinator;
}

}  // namespace

bool NamesCluster(const GlobalOptions& global) { return !NamedCoordinator(global).empty(); }

StatusOr<Connection> Connect(const GlobalOptions& global) {
  HS_ASSIGN_OR_RETURN(
      const Address address,
      Address::Parse(NamesCluster(global) ? NamedCoordinator(global) : kDefaultCoordinator));
  HS_ASSIGN_OR_RETURN(Connection connection, Connection::Open(address, global.credentials));
  // If the coordinator is not there, the first call says why.
  connection.AwaitCoordinator(std::chrono::seconds(2));
  return connection;
}

void CommandRegistry::AddGlobalFlags(CLI::App& command) {
  command
      .add_option("--coordinator", global_.coordinator,
                  fmt::format("The cluster's address; default $HALFSTEP_COORDINATOR, or else {}",
                              kDefaultCoordinator))
      ->type_name("HOST:PORT");
  AddCredentials(command, global_.credentials);
  AddJsonFlag(command, "Print JSON, for scripts");
}

void CommandRegistry::AddJsonFlag(CLI::App& command, const char* help) {
  command.add_flag_callback("--json", [this] { global_.json = true; }, help);
}

}  // namespace halfstep::cli
