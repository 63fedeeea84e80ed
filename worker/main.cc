#include <CLI/CLI.hpp>
#include <absl/time/clock.h>
#include <unistd.h>

#include <array>
#include <thread>

#include "common/host.h"
#include "common/process/command_line.h"
#include "common/process/log.h"
#include "common/process/python.h"
#include "common/process/signals.h"
#include "common/process/supervisor.h"
#include "common/spec/engines.h"
#include "common/spec/json.h"
#include "common/spec/protocol.h"
#include "common/text.h"
#include "worker/agent/agent.h"
#include "worker/agent/coordinator_client.h"
#include "worker/engine/back_ends.h"
#include "worker/engine/native_engine.h"
#include "worker/tools/doctor.h"
#include "worker/tools/probe.h"

namespace halfstep {
namespace {

constexpr const char* kProgram = "halfstep-worker";
// How long a device that held up a task gets to finish it.
constexpr absl::Duration kStallPatience = absl::Seconds(30);

struct Options {
  std::string coordinator = kDefaultCoordinator;
  std::string metrics = "127.0.0.1:0";
  DeviceRequest device;
  bool doctor = false;
  bool json = false;
  std::string name;
  std::string advertised_host;
  std::string ready_file;
  std::string node;
  std::string job_folder;
  Credentials credentials = CredentialsFromEnvironment();
  int processes = 0;
  std::string engine = kNativeEngine;
  bool trusts_remote_code = false;
  bool allows_downloads = false;
  double drain_seconds = 10;
};

std::string HostName() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return host.data();
}

std::string NameOf(const Options& options) {
  return Printable(options.name.empty() ? fmt::format("{}-{}", HostName(), getpid())
                                        : options.name);
}

std::string NodeOf(const Options& options) {
  return Printable(options.node.empty() ? HostName() : options.node);
}

worker::v1::Hello Introduce(const Options& options, const OpenedDevice& opened) {
  worker::v1::Hello hello;
  hello.set_protocol_version(kProtocolVersion);
  v1::Worker& worker = *hello.mutable_worker();
  worker.set_name(NameOf(options));
  worker.set_node(NodeOf(options));
  worker.set_engine(kNativeEngine);
  if (!options.job_folder.empty()) worker.set_job_folder(options.job_folder);
  worker.set_device_kind(opened.device->traits().kind);
  worker.set_device(opened.device->traits().description);
  worker.set_device_reason(Printable(opened.reason));
  worker.set_version(Version());
  if (!opened.device->traits().identity.empty())
    worker.set_device_id(Printable(opened.device->traits().identity));
  return hello;
}

Status RunAnyProbe(Device& device, const Engine::Task& task, v1::ProbeResult& result) {
  const worker::v1::ProbeTask& probe = task.plan.probe();
  return probe.probe().has_doctor()
             ? RunCheckup(device, probe, task.rendezvous, task.host, *result.mutable_checkup())
             : RunProbe(device, probe, task.wanted, result);
}

// A worker may be deep in a kernel or a collective, so it leaves without unwinding. The coordinator
// and its peers see its connections close.
[[noreturn]] void Leave(const Status& status) { std::_Exit(Conclude(kProgram, status)); }

// Sends heartbeats. A stop signal begins a drain, and a second Ctrl-C ends the process at once.
[[noreturn]] void KeepWatch(Agent& agent, const CoordinatorClient& client,
                            absl::Duration patience) {
  StopRequest stop;
  const auto beat = [&] {
    MetricsServer::Pulse(client.connected());
    stop.Await(agent.Beat());
  };
  while (!stop.made()) beat();
  if (agent.Drain()) Log(Severity::kInfo, "draining; a second Ctrl-C or SIGKILL stops it at once");
  for (absl::Time connected = absl::Now(); agent.Drain() && absl::Now() - connected < patience;) {
    if (client.connected()) connected = absl::Now();
    beat();
    if (stop.demands()) break;
  }
  Log(Severity::kInfo, "stopping");
  Leave(OkStatus());
}

[[noreturn]] void KeepConnected(const worker::v1::Hello& hello, Agent& agent, NativeEngine& engine,
                                CoordinatorClient& client) {
  absl::Time complained = absl::InfinitePast();
  for (int failures = 0;; ++failures) {
    bool joined = false;
    const Status ended =
        client.Serve(agent.Introduce(hello), [&](const worker::v1::ConnectResponse& message) {
          if (!std::exchange(joined, true)) MetricsServer::Pulse(true);
          agent.OnMessage(message);
        });
    if (ended.ok()) Log(Severity::kInfo, "drained; stopping");
    // Credentials that go wrong later may be in the middle of a rotation, and are worth waiting
    // for.
    if (ended.ok() || absl::IsFailedPrecondition(ended) || absl::IsUnimplemented(ended) ||
        (absl::IsInvalidArgument(ended) && complained == absl::InfinitePast()))
      Leave(ended);
    if (joined) failures = 0;
    if (failures <= 1 || absl::Now() - complained > absl::Minutes(1)) {
      complained = absl::Now();
      Log(Severity::kWarning, "{}; still trying", Message(ended));
    }
    if (joined) agent.OnDisconnected();
    if (absl::IsDeadlineExceeded(ended) && !engine.AwaitIdle(kStallPatience))
      Leave(absl::InternalError("the device is stuck in a task, which only a new process cures"));
    absl::SleepFor(absl::IsResourceExhausted(ended)
                       ? absl::Seconds(10)
                       : absl::Milliseconds(std::min(50 * (failures + 1), 500)));
  }
}

// NCCL uses NVLink only between GPUs that one container sees, so a pod's workers share one. Each
// gets this process's arguments, and then those that differ.
Status StartProcesses(const Options& options, std::span<char*> arguments) {
  CatchStopSignals();
  HS_ASSIGN_OR_RETURN(Address metrics, Address::Parse(options.metrics));
  const int threads = options.device.threads > 0 ? options.device.threads
                                                 : std::max(1, UsableCores() / options.processes);
  std::vector<std::vector<std::string>> workers(options.processes,
                                                {arguments.begin(), arguments.end()});
  for (int i = 0; i < options.processes; ++i, metrics.port += metrics.port > 0 ? 1 : 0) {
    workers[i].insert(
        workers[i].end(),
        {"--processes=0", fmt::format("--local-rank={}", options.device.local_rank + i),
         fmt::format("--name={}-{}", options.name.empty() ? HostName() : options.name, i),
         fmt::format("--threads={}", threads), "--metrics=" + metrics.ToString()});
    if (!options.ready_file.empty())
      workers[i].push_back(fmt::format("--ready-file={}.{}", options.ready_file, i));
  }
  return SuperviseCopies(workers);
}

// Replaces this process with the Python worker, whose Options in python/halfstep/stock/worker.py
// are the other side. Returns only if that fails.
Status BecomeTransformersWorker(const Options& options) {
  if (options.doctor || options.device.memory_limit_bytes != DeviceRequest().memory_limit_bytes)
    return Invalid("--doctor and --memory-limit are for the native engine");
  HS_RETURN_IF_ERROR(Address::Parse(options.coordinator).status());
  HS_RETURN_IF_ERROR(Address::Parse(options.metrics).status());
  HS_ASSIGN_OR_RETURN(Command command, EngineCommand("halfstep.stock.worker"));
  HS_ASSIGN_OR_RETURN(std::vector<std::string> variables,
                      PythonEnvironment(options.device.name, 0, options.device.local_rank));
  if (!options.advertised_host.empty())
    variables.push_back("HALFSTEP_ADVERTISE_HOST=" + options.advertised_host);
  command.arguments.push_back(Dump({{"coordinator", options.coordinator},
                                    {"name", NameOf(options)},
                                    {"node", NodeOf(options)},
                                    {"job_folder", options.job_folder},
                                    {"version", Version()},
                                    {"device", options.device.name},
                                    {"threads", options.device.threads},
                                    {"metrics", options.metrics},
                                    {"ready_file", options.ready_file},
                                    {"token_file", options.credentials.token_file},
                                    {"ca_file", options.credentials.ca_file},
                                    {"drain_seconds", options.drain_seconds},
                                    {"logs_json", LogsJson()},
                                    {"trusts_remote_code", options.trusts_remote_code},
                                    {"allows_downloads", options.allows_downloads}}));
  RaiseFileLimit();
  return ReplaceProcess(command.program, command.arguments, variables);
}

Status Serve(const Options& options) {
  CatchStopSignals();
  RaiseFileLimit();
  HS_ASSIGN_OR_RETURN(const Address coordinator, Address::Parse(options.coordinator));
  HS_ASSIGN_OR_RETURN(const Address metrics_address, Address::Parse(options.metrics));
  HS_ASSIGN_OR_RETURN(const OpenedDevice opened, OpenDevice(options.device));
  HS_ASSIGN_OR_RETURN(const std::unique_ptr<MetricsServer> metrics,
                      MetricsServer::Start(metrics_address));
  const worker::v1::Hello hello = Introduce(options, opened);
  SeriesSet series(metrics->registry(), {});
  series
      .AddGauge("halfstep_worker_info", "Always 1. The labels describe the worker.",
                {{"worker", hello.worker().name()},
                 {"device", hello.worker().device_kind()},
                 {"version", Version()}})
      .Set(1);
  Log(Severity::kInfo, "worker {} ({}) uses {} ({}), with metrics on {}", hello.worker().name(),
      Version(), hello.worker().device_kind(), hello.worker().device(),
      metrics->address().ToString());
  if (!opened.reason.empty())
    Log(Severity::kInfo, "--device auto chose {}: {}", hello.worker().device_kind(), opened.reason);
  if (!options.ready_file.empty()) {
    HS_RETURN_IF_ERROR(WriteFileAtomically(options.ready_file,
                                           Dump({{"metrics", metrics->address().ToString()}})));
  }

  CoordinatorClient client(coordinator, options.credentials);
  NativeEngine engine(*opened.device, hello.worker().name(), metrics->registry(), &RunAnyProbe);
  Agent agent(engine, options.advertised_host,
              [&](const worker::v1::ConnectRequest& message) { client.Send(message); });
  SetLogTap([&](Severity severity, std::string_view line) {
    worker::v1::ConnectRequest message;
    message.mutable_log()->set_is_warning(severity != Severity::kInfo);
    message.mutable_log()->set_message(Abridge(Printable(line), kMaxLogEntryBytes));
    client.Send(message);
  });
  std::thread([&] { KeepWatch(agent, client, absl::Seconds(options.drain_seconds)); }).detach();
  KeepConnected(hello, agent, engine, client);
}

Status Start(const Options& options, std::span<char*> arguments) {
  if (options.engine == kNativeEngine && (options.trusts_remote_code || options.allows_downloads))
    return Invalid("--trust-remote-code and --allow-downloads need --engine transformers");
  if (options.processes > 0) return StartProcesses(options, arguments);
  if (options.engine == kTransformersEngine) return BecomeTransformersWorker(options);
  return options.doctor ? RunDoctor(options.device, options.json) : Serve(options);
}

}  // namespace
}  // namespace halfstep

int main(int argc, char** argv) {
  halfstep::Options options;
  CLI::App app("Trains on one device, for the jobs that a coordinator gives it.",
               halfstep::kProgram);
  app.option_defaults()->take_last();
  app.add_option("--coordinator", options.coordinator, "The coordinator to join")
      ->type_name("HOST:PORT")
      ->envname("HALFSTEP_COORDINATOR")
      ->capture_default_str();
  app.add_option("--engine", options.engine, "The engine whose jobs this worker takes")
      ->transform(
          CLI::IsMember({halfstep::kNativeEngine, halfstep::kTransformersEngine}, CLI::ignore_case))
      ->capture_default_str();
  app.add_flag("--trust-remote-code", options.trusts_remote_code,
               "For --engine transformers: run the code of any model that a job names");
  app.add_flag("--allow-downloads", options.allows_downloads,
               "For --engine transformers: download from the hub even where paths are confined");
  app.add_option("--device", options.device.name, "auto, cpu, cuda or cuda:N")
      ->capture_default_str();
  app.add_option("--local-rank", options.device.local_rank,
                 "Its place among this machine's workers, which take the GPUs in turn")
      ->check(CLI::NonNegativeNumber);
  CLI::Option* doctor =
      app.add_flag("--doctor", options.doctor, "Check this machine and its devices, and exit");
  app.add_flag("--json", options.json, "Print the doctor's findings as JSON")->needs(doctor);
  app.add_option("--threads", options.device.threads, "Threads for CPU kernels; default all cores")
      ->check(CLI::Range(1, 1024));
  app.add_option("--memory-limit", options.device.memory_limit_bytes,
                 "The most that its tensors may take, as in 20GiB")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->check(CLI::PositiveNumber.description(""))
      ->type_name("SIZE");
  app.add_option("--name", options.name, "Its name in lists and errors; default HOST-PID");
  app.add_option("--metrics", options.metrics, "Where to serve /metrics; port 0 picks a free one")
      ->type_name("HOST:PORT")
      ->capture_default_str();
  app.add_option(
         "--advertise-host", options.advertised_host,
         "Where other workers reach this one; default the address that the coordinator sees")
      ->type_name("HOST");
  app.add_option("--ready-file", options.ready_file, "Write the bound address here, as JSON")
      ->type_name("FILE");
  app.add_option("--node", options.node, "The machine that it is on; default the host's name");
  app.add_option("--job-folder", options.job_folder,
                 "Serve only the job that has this folder, as for `halfstep join`")
      ->type_name("DIR");
  app.add_option("--processes", options.processes,
                 "Keep this many workers running, each with the next GPU, name and metrics port")
      ->check(CLI::Range(0, 64))
      ->excludes(doctor);
  app.add_option("--drain-timeout", options.drain_seconds,
                 "After SIGTERM, how long to wait for a coordinator that is away")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.0, 86400.0))
      ->capture_default_str();
  halfstep::AddCredentials(app, options.credentials);
  halfstep::AddLogFormat(app);
  halfstep::AddGroupWritable(app);
  if (const std::optional<int> exit_status = halfstep::ParseCommandLine(app, argc, argv))
    return *exit_status;
  return halfstep::Conclude(halfstep::kProgram,
                            halfstep::Start(options, std::span(argv, argc).subspan(1)));
}
