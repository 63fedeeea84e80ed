// `halfstep view`.

#include "cli/commands/commands.h"
#include "cli/commands/registry.h"
#include "cli/local/run_folders.h"
#include "cli/render/display.h"
#include "common/process/signals.h"
#include "coordinator/web/page.h"

namespace halfstep::cli {
namespace {

struct ViewOptions {
  std::vector<std::string> folders;
  int port = 0;
};

Status RunView(const GlobalOptions& global, const ViewOptions& options) {
  using coordinator::Authorizer;
  if (!global.coordinator.empty())
    return Invalid("`view` opens folders on this machine; a coordinator serves its own page");
  coordinator::DigestCache digests;
  HS_ASSIGN_OR_RETURN(const auto site, OpenRunFolders(options.folders, digests));
  site->Look();  // Reads the histories, so that the page opens at once.
  CatchStopSignals();
  Authorizer authorizer({}, Authorizer::Audience::kOwnAccount, 0);
  coordinator::Page page(*site, authorizer, digests);
  HS_ASSIGN_OR_RETURN(const auto server,
                      coordinator::HttpServer::Start({"127.0.0.1", options.port}, {},
                                                     [&](const coordinator::HttpRequest& request) {
                                                       return page.Answer(request);
                                                     }));
  global.json ? PrintJson({{"web", server->url()}})
              : Print(fmt::format("the page is at {}; press Ctrl-C to stop\n", server->url()));
  while (AwaitStopSignal(absl::Hours(1)) == 0) {
  }
  return OkStatus();
}

}  // namespace

void AddViewCommand(CommandRegistry& registry) {
  const auto [command, options] = registry.Add("view", "Show run folders on a web page", &RunView);
  command.add_option("DIR", options.folders, "Run folders, or folders of them")
      ->required()
      ->type_name("");
  command.add_option("--port", options.port, "On 127.0.0.1; default a free one")
      ->check(CLI::Range(1, 65535));
  registry.AddJsonFlag(command, "Print the page's address as JSON");
}

}  // namespace halfstep::cli
