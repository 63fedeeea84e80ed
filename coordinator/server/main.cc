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
#include "coordinator/server/event_loop.h"
#include "coordinator/server/listener.h"
#include "coordinator/server/services.h"

namespace halfstep::coordinator {
namespace {

constexpr double kUsualRateLimit = 500;

struct Options {
  std::string listen = kDefaultCoordinator;
  std::string metrics = "127.0.0.1:7421";
  std::string state_folder = "halfstep-state";
  std::string volume = ".";
  std::string ready_file;
  TlsFiles tls;
  std::string token_folder;
  std::vector<std::string> data_roots;
  std::optional<double> rate_limit;
  double drain_seconds = 600;
  bool insecure = false;
  bool group_writable = false;
  double heartbeat_seconds = absl::ToDoubleSeconds(Timeouts().heartbeat);
  double reconnect_seconds = absl::ToDoubleSeconds(Timeouts().reconnect);
};

StatusOr<Path> RealFolder(const char* flag, const std::string& path) {
  const StatusOr<Path> real = RealPath(path);
  if (!real.ok()) return Error(real.status().code(), "{}: {}", flag, Message(real.status()));
  if (!IsUtf8(real->string())) return Invalid("the path {} is not UTF-8", real->string());
  return *real;
}

StatusOr<Sandbox> SandboxFor(const Options& options) {
  Sandbox sandbox;
  HS_ASSIGN_OR_RETURN(sandbox.volume, RealFolder("--volume", options.volume));
  HS_ASSIGN_OR_RETURN(sandbox.state_folder, FollowLinks(options.state_folder));
  if (!IsUtf8(sandbox.state_folder.string()))
    return Invalid("the path {} is not UTF-8", sandbox.state_folder.string());
  if (options.token_folder.empty() && options.data_roots.empty()) return sandbox;
  sandbox.roots = {sandbox.volume};
  for (const std::string& root : options.data_roots) {
    // Only workers need have it.
    HS_ASSIGN_OR_RETURN(const Path real, FollowLinks(root));
    if (real != sandbox.volume) sandbox.roots.push_back(real);
  }
  return sandbox;
}

Status CheckSafety(const Options& options, const Address& address, const Sandbox& sandbox) {
  const bool guarded = !options.token_folder.empty() && !options.tls.key.empty();
  if (!address.IsLoopback() && !guarded && !options.insecure) {
    return Invalid(
        "anyone who can reach {} could run jobs and read files; give --tls-cert, --tls-key and "
        "--token-dir, or else --insecure if you trust that network",
        options.listen);
  }
  for (const std::string& secret : {options.tls.key, options.token_folder}) {
    const Path real = FollowLinks(secret).value_or("");
    const auto holds = [&](const Path& root) { return IsWithin(real, root); };
    if (!secret.empty() && (holds(sandbox.volume) || std::ranges::any_of(sandbox.roots, holds)))
      return Invalid(
          "{} is where jobs and clients can read it; move it, or choose another --volume", secret);
  }
  return OkStatus();
}

void RunUntilStopped(EventLoop& loop, Authorizer& authorizer) {
  Status tokens;
  for (int64_t tick = 1; AwaitStopSignal(absl::Milliseconds(200)) == 0; ++tick) {
    loop.OnTick();
    MetricsServer::Pulse(true);
    if (tick % 5 != 0) continue;
    if (const Status loaded = authorizer.Load();
        std::exchange(tokens, loaded) != loaded && !loaded.ok())
      Log(Severity::kWarning, "keeping the old tokens: {}", Message(loaded));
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
  HS_ASSIGN_OR_RETURN(Address address, Address::Parse(options.listen));
  HS_ASSIGN_OR_RETURN(const Address metrics_address, Address::Parse(options.metrics));
  HS_ASSIGN_OR_RETURN(const Sandbox sandbox, SandboxFor(options));
  HS_RETURN_IF_ERROR(CheckSafety(options, address, sandbox));
  Authorizer authorizer(
      options.token_folder,
      options.insecure         ? Authorizer::Audience::kAnyone
      : options.group_writable ? Authorizer::Audience::kOwnGroup
                               : Authorizer::Audience::kOwnAccount,
      options.rate_limit.value_or(options.token_folder.empty() ? 0 : kUsualRateLimit));
  HS_RETURN_IF_ERROR(authorizer.Load());
  HS_ASSIGN_OR_RETURN(Store store, Store::Open(options.state_folder));
  HS_ASSIGN_OR_RETURN(SavedState saved, store.Load());
  HS_ASSIGN_OR_RETURN(const std::unique_ptr<MetricsServer> metrics,
                      MetricsServer::Start(metrics_address));

  ClusterMetrics series(metrics->registry());
  EventLoop loop(
      std::move(store), std::move(saved), sandbox,
      {absl::Seconds(options.heartbeat_seconds), absl::Seconds(options.reconnect_seconds)}, series);
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  const std::unique_ptr<grpc::Service> jobs = MakeJobService(loop, authorizer);
  const std::unique_ptr<grpc::Service> files = MakeVolumeService(loop, authorizer);
  builder.RegisterService(jobs.get()).RegisterService(files.get());
  const std::unique_ptr<WorkerService> workers = WorkerService::Register(loop, authorizer, builder);
  HS_ASSIGN_OR_RETURN(const std::unique_ptr<grpc::Server> server,
                      Listen(builder, options.tls, address));
  authorizer.OnListening(address);
  workers->Start();
  Log(Severity::kInfo, "coordinator {} listens on {}, with metrics on {} and the volume {}",
      Version(), address.ToString(), metrics->address().ToString(), sandbox.volume.string());
  RouteGrpcLog(true);
  MetricsServer::Pulse(true);

  Status status;
  if (!options.ready_file.empty()) {
    status = WriteFileAtomically(
        options.ready_file,
        Dump({{"address", address.ToString()}, {"metrics", metrics->address().ToString()}}));
  }
  if (status.ok()) RunUntilStopped(loop, authorizer);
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
  app.option_defaults()->always_capture_default();
  app.add_option("--listen", options.listen, "Where to serve gRPC; port 0 picks a free one")
      ->type_name("HOST:PORT");
  app.add_option("--metrics", options.metrics, "Where to serve /metrics")->type_name("HOST:PORT");
  app.add_option("--state-dir", options.state_folder, "The database's folder, on a local disk")
      ->type_name("DIR");
  app.add_option("--volume", options.volume,
                 "Data and job folders; workers must see it at the same path")
      ->type_name("DIR");
  app.add_option("--ready-file", options.ready_file, "Write the bound addresses here, as JSON")
      ->type_name("FILE");
  app.add_option("--heartbeat-timeout", options.heartbeat_seconds,
                 "A worker that is silent for this long is dropped")
      ->type_name("SECONDS")
      ->envname("HALFSTEP_HEARTBEAT_TIMEOUT")
      ->check(CLI::Range(0.5, 86400.0));
  app.add_option("--reconnect-timeout", options.reconnect_seconds,
                 "After a restart, how long to wait for a job's workers before using a checkpoint")
      ->type_name("SECONDS")
      ->envname("HALFSTEP_RECONNECT_TIMEOUT")
      ->check(CLI::Range(0.0, 86400.0));
  CLI::Option* certificate =
      app.add_option("--tls-cert", options.tls.certificate, "Serve TLS with this chain, in PEM")
          ->type_name("FILE");
  certificate->needs(app.add_option("--tls-key", options.tls.key, "Its key")
                         ->type_name("FILE")
                         ->needs(certificate));
  app.add_option("--token-dir", options.token_folder,
                 "Take only the tokens in its files viewer, submitter and worker")
      ->type_name("DIR");
  app.add_option("--data-root", options.data_roots,
                 "Jobs may read here and on the volume, and nowhere else; may be repeated")
      ->type_name("DIR")
      ->default_str("");
  app.add_option("--drain-timeout", options.drain_seconds,
                 "Seconds that running jobs get to checkpoint when it is asked to stop; 0 for none")
      ->capture_default_str()
      ->check(CLI::Range(0.0, 86400.0));
  app.add_option("--rate-limit", options.rate_limit,
                 "Calls a second for each token; default 500 with tokens, and 0 is none")
      ->check(CLI::Range(0.0, 1e6));
  app.add_flag("--insecure", options.insecure,
               "Without tokens, serve anyone; and allow --listen beyond loopback without TLS");
  halfstep::AddLogFormat(app);
  halfstep::AddGroupWritable(app);
  if (const std::optional<int> exit_status = halfstep::ParseCommandLine(app, argc, argv))
    return *exit_status;
  options.group_writable = app.count("--group-writable") > 0;
  return halfstep::Conclude(app.get_name(), halfstep::coordinator::Serve(options));
}
