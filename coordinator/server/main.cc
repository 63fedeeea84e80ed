#include <CLI/CLI.hpp>
#include <absl/synchronization/mutex.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "common/host.h"
#include "common/job/json.h"
#include "common/process/channel.h"
#include "common/process/command_line.h"
#include "common/process/log.h"
#include "common/process/signals.h"
#include "common/text.h"
#include "coordinator/server/services.h"
#include "coordinator/server/shell.h"

namespace halfstep::coordinator {
namespace {

struct Options {
  std::string listen = kDefaultCoordinator;
  std::string metrics = "127.0.0.1:7421";
  std::string state_folder = "halfstep-state";
  std::string volume = ".";
  std::string ready_file;
  bool insecure = false;
  double heartbeat_seconds = absl::ToDoubleSeconds(Timeouts().heartbeat);
  double reconnect_seconds = absl::ToDoubleSeconds(Timeouts().reconnect);
};

// Sets the port of `address` to the one that was bound.
StatusOr<std::unique_ptr<grpc::Server>> Listen(grpc::ServerBuilder& builder, Address& address) {
  // Otherwise a second coordinator could bind the same port, and take half of the workers.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, Keepalive().interval_milliseconds);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, Keepalive().timeout_milliseconds);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kWorkerKeepalive.interval_milliseconds / 2);
  // A fixed window, since to measure it would take a ping for nearly every report.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 4 << 20);
  int port = 0;
  builder.AddListeningPort(address.ToString(), grpc::InsecureServerCredentials(), &port);
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr) {
    return Error(StatusCode::kUnavailable,
                 "cannot listen on {}; the port may be in use, so choose another with --listen",
                 address.ToString());
  }
  address.port = port;
  return server;
}

Status Serve(const Options& options) {
  HS_ASSIGN_OR_RETURN(Address address, Address::Parse(options.listen));
  HS_ASSIGN_OR_RETURN(const Address metrics_address, Address::Parse(options.metrics));
  if (!address.IsLoopback() && !options.insecure) {
    return Invalid(
        "anyone who can reach {} could run jobs and read the workers' files; add --insecure "
        "if you trust that network",
        options.listen);
  }
  HS_ASSIGN_OR_RETURN(const Path volume, RealPath(options.volume));
  if (!IsUtf8(volume.string())) return Invalid("the path {} is not UTF-8", volume.string());
  HS_ASSIGN_OR_RETURN(Store store, Store::Open(options.state_folder));
  HS_ASSIGN_OR_RETURN(SavedState saved, store.Load());
  HS_ASSIGN_OR_RETURN(const std::unique_ptr<MetricsServer> metrics,
                      MetricsServer::Start(metrics_address));

  Shell shell(std::move(store), std::move(saved), volume,
              {absl::Seconds(options.heartbeat_seconds), absl::Seconds(options.reconnect_seconds)},
              metrics->registry());
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  const std::unique_ptr<grpc::Service> jobs = MakeJobService(shell);
  builder.RegisterService(jobs.get());
  const std::unique_ptr<WorkerService> workers = WorkerService::Register(shell, builder);
  HS_ASSIGN_OR_RETURN(const std::unique_ptr<grpc::Server> server, Listen(builder, address));
  workers->Start();
  Log(Severity::kInfo, "coordinator {} listens on {}, with metrics on {} and the volume {}",
      Version(), address.ToString(), metrics->address().ToString(), volume.string());

  Status status;
  if (!options.ready_file.empty()) {
    status = WriteFileAtomically(
        options.ready_file,
        Dump({{"address", address.ToString()}, {"metrics", metrics->address().ToString()}}));
  }
  while (status.ok() && !AwaitStopSignal(absl::Milliseconds(200))) shell.OnTick();
  Log(Severity::kInfo, "stopping");
  shell.Freeze();
  // Long enough for watchers to hear of a job that has just ended.
  server->Shutdown(std::chrono::system_clock::now() + std::chrono::seconds(1));
  return status;
}

}  // namespace
}  // namespace halfstep::coordinator

int main(int argc, char** argv) {
  halfstep::CatchStopSignals();
  halfstep::RaiseFileLimit();
  // Debian builds Abseil with this check on, and it grows dearer with every connection.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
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
  app.add_flag("--insecure", options.insecure,
               "Allow --listen beyond loopback, with no authentication");
  if (const std::optional<int> exit_status = halfstep::ParseCommandLine(app, argc, argv))
    return *exit_status;
  return halfstep::Conclude(app.get_name(), halfstep::coordinator::Serve(options));
}
