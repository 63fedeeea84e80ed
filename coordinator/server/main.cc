#include <CLI/CLI.hpp>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>

#include "common/host.h"
#include "common/process/channel.h"
#include "common/process/command_line.h"
#include "common/process/log.h"
#include "common/process/signals.h"
#include "common/spec/json.h"
#include "common/text.h"
#include "coordinator/server/job_commands.h"
#include "coordinator/server/listener.h"
#include "coordinator/server/options.h"
#include "coordinator/server/services.h"
#include "coordinator/web/page.h"

namespace halfstep::coordinator {
namespace {

constexpr double kUsualRateLimit = 500;

// The page of a cluster, with all that it needs.
struct Web {
  Web(EventLoop& loop, Authorizer& authorizer, const Options& options)
      : site(MakeClusterSite(loop)), page(*site, authorizer, digests, HostsOf(options)) {}

  static std::set<std::string> HostsOf(const Options& options) {
    std::set<std::string> hosts;
    for (const std::string& host : options.web_hosts) hosts.insert(Lowercase(host));
    return hosts;
  }

  std::unique_ptr<Site> site;
  DigestCache digests;
  Page page;
  std::unique_ptr<HttpServer> server;
};

// Null if there is to be none.
StatusOr<std::unique_ptr<Web>> StartWeb(EventLoop& loop, Authorizer& authorizer,
                                        const Certificate& certificate, const Options& options) {
  if (options.web == "none") return nullptr;
  HS_ASSIGN_OR_RETURN(const Address address, ParseGuarded(options, options.web));
  auto web = std::make_unique<Web>(loop, authorizer, options);
  HS_ASSIGN_OR_RETURN(web->server,
                      HttpServer::Start(address, certificate.identity(),
                                        [page = &web->page](const HttpRequest& request) {
                                          return page->Answer(request);
                                        }));
  return web;
}

Status CheckRclone(const Options& options, const Sandbox& sandbox) {
  if (options.archive.empty() && options.data_remotes.empty()) return OkStatus();
  std::vector<std::string> paths = options.data_remotes;
  paths.push_back(options.archive);
  return Rclone(RcloneScratch(sandbox), [] { return true; }).CheckRemotes(paths);
}

void RunUntilStopped(EventLoop& loop, Authorizer& authorizer, Certificate& certificate, Web* web) {
  const auto warn_once = [](const char* what, Status& last, const Status& loaded) {
    if (std::exchange(last, loaded) != loaded && !loaded.ok())
      Log(Severity::kWarning, "keeping the old {}: {}", what, Message(loaded));
  };
  Status tokens;
  Status pair;
  for (int64_t tick = 1; AwaitStopSignal(absl::Milliseconds(200)) == 0; ++tick) {
    loop.OnTick();
    MetricsServer::Pulse(true);
    if (tick % 5 != 0) continue;
    warn_once("tokens", tokens, authorizer.Load());
    warn_once("certificate", pair, certificate.Load());
    if (web != nullptr) web->server->UseIdentity(certificate.identity()).IgnoreError();
  }
  MetricsServer::Pulse(false);
}

// The next coordinator may be of another release, which would refuse today's workers and so lose
// the steps that only they hold. A second Ctrl-C ends the wait.
void SaveRunningJobs(EventLoop& loop, absl::Duration timeout) {
  const auto suspend = [](Cluster& cluster, Context& context) { return cluster.Suspend(context); };
  StopRequest stop;
  stop.Make();
  const absl::Time deadline = absl::Now() + timeout;
  for (bool first = true; timeout > absl::ZeroDuration() && !loop.Call(suspend); first = false) {
    if (first)
      Log(Severity::kInfo, "checkpointing the running jobs; a second Ctrl-C stops at once");
    stop.Await(absl::Milliseconds(50));
    loop.OnTick();
    MetricsServer::Pulse(false);
    if (!stop.demands() && absl::Now() < deadline) continue;
    return Log(Severity::kWarning,
               "some steps are in no checkpoint, and last only as long as their workers");
  }
}

Status Serve(const Options& options) {
  HS_ASSIGN_OR_RETURN(Address address, ParseGuarded(options, options.listen));
  HS_ASSIGN_OR_RETURN(const Address metrics_address, Address::Parse(options.metrics));
  HS_ASSIGN_OR_RETURN(const Sandbox sandbox, SandboxFor(options));
  HS_ASSIGN_OR_RETURN(const OwnerLimits limits, LimitsFor(options));
  Authorizer authorizer(
      options.token_folder,
      options.insecure         ? Authorizer::Audience::kAnyone
      : options.group_writable ? Authorizer::Audience::kOwnGroup
                               : Authorizer::Audience::kOwnAccount,
      options.rate_limit.value_or(options.token_folder.empty() ? 0 : kUsualRateLimit));
  HS_RETURN_IF_ERROR(authorizer.Load());
  Certificate certificate(options.tls);
  HS_RETURN_IF_ERROR(certificate.Load());
  HS_ASSIGN_OR_RETURN(Store store, Store::Open(options.state_folder));
  HS_RETURN_IF_ERROR(CheckRclone(options, sandbox));
  HS_ASSIGN_OR_RETURN(SavedState saved, store.Load());
  HS_ASSIGN_OR_RETURN(const std::unique_ptr<MetricsServer> metrics,
                      MetricsServer::Start(metrics_address));

  ClusterMetrics series(metrics->registry());
  EventLoop loop(
      std::move(store), std::move(saved),
      {sandbox,
       {absl::Seconds(options.heartbeat_seconds), absl::Seconds(options.reconnect_seconds)},
       limits,
       options.archive},
      series);
  HS_ASSIGN_OR_RETURN(const std::unique_ptr<Web> web,
                      StartWeb(loop, authorizer, certificate, options));
  CallAuthorizer calls(authorizer);
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  const std::unique_ptr<grpc::Service> jobs = MakeJobService(loop, calls);
  const std::unique_ptr<grpc::Service> files = MakeVolumeService(loop, calls);
  builder.RegisterService(jobs.get()).RegisterService(files.get());
  const std::unique_ptr<WorkerService> workers = WorkerService::Register(loop, calls, builder);
  HS_ASSIGN_OR_RETURN(const std::unique_ptr<grpc::Server> server,
                      Listen(builder, certificate, address));
  calls.OnListening(address);
  workers->Start();
  Log(Severity::kInfo, "coordinator {} listens on {}, with metrics on {} and the volume {}",
      Version(), address.ToString(), metrics->address().ToString(), sandbox.volume.string());
  Json addresses = {{"address", address.ToString()}, {"metrics", metrics->address().ToString()}};
  if (web) {
    addresses["web"] = web->server->url();
    Log(Severity::kInfo, "the page is at {}", web->server->url());
  }
  RouteGrpcLog(true);
  MetricsServer::Pulse(true);

  Status status = options.ready_file.empty()
                      ? OkStatus()
                      : WriteFileAtomically(options.ready_file, Dump(addresses));
  if (status.ok()) RunUntilStopped(loop, authorizer, certificate, web.get());
  SaveRunningJobs(loop, absl::Seconds(options.drain_seconds));
  Log(Severity::kInfo, "stopping");
  loop.Freeze();
  // Long enough for watchers to hear of a job that has just ended.
  server->Shutdown(std::chrono::system_clock::now() + std::chrono::seconds(1));
  workers->Stop();
  return status;
}

}  // namespace
}  // namespace halfstep::coordinator

int main(int argc, char** argv) {
  halfstep::CatchStopSignals();
  halfstep::RaiseFileLimit();
  halfstep::coordinator::Options options;
  CLI::App app("Queues training jobs, judges every step, and commits checkpoints.",
               "halfstep-coordinator");
  halfstep::coordinator::AddFlags(app, options);
  if (const std::optional<int> exit_status = halfstep::ParseCommandLine(app, argc, argv))
    return *exit_status;
  options.group_writable = app.count("--group-writable") > 0;
  return halfstep::Conclude(app.get_name(), halfstep::coordinator::Serve(options));
}
