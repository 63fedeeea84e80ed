// `halfstep list`.

#include "cli/commands/commands.h"
#include "cli/commands/registry.h"
#include "cli/render/display.h"

namespace halfstep::cli {
namespace {

struct ListOptions {};

Status RunList(Connection& connection, const GlobalOptions& global,
               const ListOptions& /*options*/) {
  HS_ASSIGN_OR_RETURN(const v1::ListJobsResponse jobs, connection.ListJobs());
  global.json ? PrintJson(ToJson(jobs).value("jobs", Json::array())) : Print(JobTable(jobs));
  return OkStatus();
}

}  // namespace

void AddListCommand(CommandRegistry& registry) {
  registry.AddRemote("list", "List the jobs, newest first", &RunList);
}

}  // namespace halfstep::cli
