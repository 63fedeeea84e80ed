// `halfstep list`.

#include "cli/commands/commands.h"
#include "cli/commands/registry.h"
#include "cli/render/display.h"
#include "common/spec/words.h"

namespace halfstep::cli {
namespace {

struct ListOptions {
  std::optional<std::string> owner;
  std::vector<std::string> states;
};

std::map<std::string, v1::JobState> StatesByWord() {
  std::map<std::string, v1::JobState> states;
  for (int number = 1; number <= v1::JobState_MAX; ++number) {
    const auto state = static_cast<v1::JobState>(number);
    if (v1::JobState_IsValid(number)) states[WordFor(state)] = state;
  }
  return states;
}

Status RunList(Connection& connection, const GlobalOptions& global, const ListOptions& options) {
  v1::ListJobsRequest request;
  if (options.owner) request.set_owner(*options.owner);
  for (const std::string& word : options.states) request.add_states(StatesByWord().at(word));
  HS_ASSIGN_OR_RETURN(const v1::ListJobsResponse jobs, connection.ListJobs(request));
  global.json ? PrintJson(ToJson(jobs).value("jobs", Json::array())) : Print(JobTable(jobs));
  return OkStatus();
}

}  // namespace

void AddListCommand(CommandRegistry& registry) {
  const auto [command, options] =
      registry.AddRemote("list", "List the jobs, newest first", &RunList);
  command.add_option("--owner", options.owner, "Only this owner's jobs")->type_name("NAME");
  command.add_option("--state", options.states, "Only jobs in these states, as in queued,running")
      ->type_name("STATE")
      ->delimiter(',')
      ->transform(CLI::IsMember(StatesByWord(), CLI::ignore_case));
}

}  // namespace halfstep::cli
