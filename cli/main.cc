#include <CLI/CLI.hpp>

#include <cstdlib>

#include "cli/commands.h"
#include "common/process/command_line.h"
#include "common/storage/folder.h"

namespace halfstep::cli {
namespace {

using Command = Status (*)(Connection&, const Arguments&);

void AddClusterFlags(CLI::App& app, Arguments& arguments) {
  app.add_option("--coordinator", arguments.coordinator,
                 fmt::format("Default $HALFSTEP_COORDINATOR, or else {}", kDefaultCoordinator))
      ->type_name("HOST:PORT");
  AddCredentials(app, arguments.credentials);
  app.add_flag_callback("--json", [&] { arguments.json = true; }, "Print JSON, for scripts");
}

void AddOverrides(CLI::App& command, Arguments& arguments) {
  command
      .add_option("--set", arguments.overrides,
                  "Override a key, as in optimizer.lr=1e-3; may be repeated")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
}

void AddJobFile(CLI::App& command, Arguments& arguments) {
  command.add_option("JOB", arguments.job, "The job file, in YAML or JSON")
      ->required()
      ->type_name("FILE");
  AddOverrides(command, arguments);
}

void AddFromStep(CLI::App& command, Arguments& arguments) {
  command
      .add_option("--from-step", arguments.from_step,
                  "Go back to this checkpoint, or to 0 for the start, and set the later ones aside")
      ->type_name("N")
      ->check(CLI::Range(int64_t{0}, int64_t{1'000'000'000'000}).description(""));
}

void AddRun(CLI::App& app, Arguments& arguments) {
  CLI::App& run = *app.add_subcommand("run", "Train on this machine; run it again to resume");
  AddJobFile(run, arguments);
  run.add_option("--dir", arguments.folder, "The folder for the history, checkpoints and model")
      ->required()
      ->type_name("DIR");
  run.add_option("--workers", arguments.workers, "Worker processes")
      ->check(CLI::Range(1, 256))
      ->capture_default_str();
  run.add_option("--threads", arguments.threads,
                 "Threads for each worker; default an equal share of the cores")
      ->check(CLI::Range(1, 1024));
  AddFromStep(run, arguments);
  run.add_option("--device", arguments.device, "auto, cpu, cuda or cuda:N")->capture_default_str();
  run.add_flag_callback(
      "--json", [&] { arguments.json = true; }, "Print each event as a line of JSON");
}

void AddDoctor(CLI::App& app, Arguments& arguments) {
  CLI::App& doctor = *app.add_subcommand(
      "doctor", "Check GPUs, limits and the network, on a cluster if one is named");
  doctor.add_option("--device", arguments.device, "On this machine: auto, cpu, cuda or cuda:N")
      ->capture_default_str();
  doctor.add_option("--workers", arguments.doctor_workers, "On a cluster; default the free ones")
      ->check(CLI::Range(1, 4096));
  AddClusterFlags(doctor, arguments);
}

void AddPrompts(CLI::App& generate, Arguments& arguments) {
  generate.add_option("PROMPT,--prompt", arguments.prompts, "Each gets an answer of its own");
  generate.add_option("--input", arguments.input, "A prompt on each line; - for standard input")
      ->type_name("FILE")
      ->excludes("--prompt");
  generate.add_option("--tokens", arguments.tokens, "The most new tokens; default 100")
      ->type_name("N");
  generate
      .add_option("--temperature", arguments.temperature,
                  "Default 0, the likeliest token; or 1 with --top-k")
      ->type_name("T");
  generate.add_option("--top-k", arguments.top_k, "Draw among this many likeliest tokens")
      ->type_name("K");
  generate.add_flag("--chat", arguments.chat, "Each prompt is a user's turn in the chat template");
  for (const auto& [flag, key] : {std::pair("--seed", "seed"),
                                  {"--beam-size", "validate.beam_size"},
                                  {"--length-penalty", "validate.length_penalty"}}) {
    const auto set = [&arguments, name = key](const std::string& value) {
      arguments.overrides.push_back(fmt::format("{}={}", name, value));
    };
    generate.add_option_function<std::string>(flag, set, fmt::format("As --set {}", key))
        ->type_name("N");
  }
}

void AddProbes(CLI::App& app, Arguments& arguments) {
  const auto add = [&](const char* name, const char* help) -> CLI::App& {
    CLI::App& added = *app.add_subcommand(name, help);
    added.footer("It runs on a cluster if one is named, and otherwise on this machine.");
    AddJobFile(added, arguments);
    added.get_option("JOB")->description(
        "A job file; or a model alone, as a config.json or its folder");
    added
        .add_option("--checkpoint", arguments.checkpoint,
                    "Take the weights from here, not the initial ones")
        ->type_name("DIR");
    added.add_option("--device", arguments.device, "On this machine: auto, cpu, cuda or cuda:N")
        ->capture_default_str();
    added.add_option("--threads", arguments.threads, "On this machine; default all cores")
        ->check(CLI::Range(1, 1024));
    AddClusterFlags(added, arguments);
    added.get_option("--coordinator")->description("Default $HALFSTEP_COORDINATOR");
    return added;
  };
  CLI::App& verify =
      add("verify", "Compare one batch in the job's recipe with FP32, tensor by tensor");
  verify.add_option("--atol", arguments.atol, "The absolute tolerance")->capture_default_str();
  verify.add_option("--rtol", arguments.rtol, "The relative tolerance")->capture_default_str();
  CLI::App& generate = add("generate", "Continue prompts, translate them, or fill their masks");
  generate.get_option("JOB")->description("A model's folder or its name on the hub; or a job file");
  AddPrompts(generate, arguments);
  CLI::App& bench = add("bench", "Measure a step's time and memory on one worker");
  const auto add_list = [&](const char* name, auto& values, const char* help) {
    bench.add_option(name, values, help)
        ->delimiter(',')
        ->allow_extra_args(false)
        ->type_name("A,B,...");
  };
  add_list("--recipes", arguments.recipes, "Default the job's");
  add_list("--batch-sizes", arguments.batch_sizes, "Default the job's");
  add_list("--lengths", arguments.lengths, "Sequence lengths; default the job's");
  bench.add_flag("--profile", arguments.profile, "Break each step down by phase and kernel");
  bench.add_option("--seconds", arguments.seconds, "How long to time each case")
      ->capture_default_str();
}

void AddDryRun(CLI::App& submit, Arguments& arguments) {
  CLI::Option* dry_run =
      submit
          .add_flag("--dry-run", arguments.dry_run,
                    "Only print what memory each worker would need; this needs no cluster")
          ->excludes("--watch");
  submit
      .add_option("--workers", arguments.plan_workers,
                  "Plan for this many; default those that are connected")
      ->check(CLI::Range(1, 4096))
      ->needs(dry_run);
  const auto add_memory = [&](const char* name, int64_t& bytes, const char* help) {
    return submit.add_option(name, bytes, help)
        ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
        ->check(CLI::PositiveNumber.description(""))
        ->type_name("SIZE")
        ->needs(dry_run);
  };
  add_memory("--gpu-memory", arguments.gpu_bytes, "Plan for GPUs of this size, as in 80GB");
  add_memory("--cpu-memory", arguments.cpu_bytes, "Plan for CPU workers with this much each")
      ->excludes("--gpu-memory");
}

// Adds commands that speak to a coordinator. Parsing sets `chosen` to the one that is given.
struct Menu {
  CLI::App& app;
  Arguments& arguments;
  Command& chosen;

  CLI::App& Add(const char* name, Command command, const char* help) const {
    CLI::App& added = *app.add_subcommand(name, help);
    added.callback([slot = &chosen, command] { *slot = command; });
    AddClusterFlags(added, arguments);
    return added;
  }

  CLI::App& AddForJob(const char* name, Command command, const char* help) const {
    CLI::App& added = Add(name, command, help);
    added.add_option("JOB", arguments.job, "Its id, or its name; id:ID is an id alone")->required();
    return added;
  }
};

void AddJobCommands(const Menu& menu) {
  Arguments& arguments = menu.arguments;
  CLI::App& submit = menu.Add("submit", &Submit, "Queue a job on a cluster, and print its id");
  AddJobFile(submit, arguments);
  submit.add_option("--idempotency-key", arguments.idempotency_key,
                    "A repeat with this key returns the same job");
  submit.add_flag("--watch", arguments.watch, "Then follow it to its end");
  AddDryRun(submit, arguments);
  menu.Add("list", &List, "List the jobs, newest first");
  menu.AddForJob("status", &ShowStatus, "Show a job's state, progress and resolved settings");
  menu.AddForJob("watch", &Watch, "Follow a job to its end");
  menu.AddForJob("history", &History, "Print a job's attempts and other events");
  menu.AddForJob("explain", &Explain,
                 "Say what went wrong with a job's numbers, where, and what to change")
      .get_option("JOB")
      ->description("Its id or its name, or else a run folder");
}

void AddOrders(const Menu& menu) {
  Arguments& arguments = menu.arguments;
  const auto add_order = [&](const char* name, Command command, const char* help) -> CLI::App& {
    CLI::App& added = menu.AddForJob(name, command, help);
    added.add_flag("--no-wait", arguments.no_wait, "Return as soon as the job has accepted it");
    return added;
  };
  add_order("set", &Set, "Change a job's settings while it runs")
      .add_option("SETTINGS,--set", arguments.overrides, "As in optimizer.lr=1e-3")
      ->type_name("KEY=VALUE")
      ->required();
  add_order("checkpoint", &Checkpoint, "Write a checkpoint now");
  add_order("export", &Export, "Write the model as it is now, or as the newest checkpoint has it")
      .add_option("--to", arguments.folder, "Then download it into this folder")
      ->type_name("DIR")
      ->excludes("--no-wait");
  add_order("pause", &Pause, "Checkpoint a job and free its workers");
  CLI::App& resume =
      menu.AddForJob("resume", &Resume, "Start a job again that is paused or has ended");
  AddOverrides(resume, arguments);
  AddFromStep(resume, arguments);
  resume.add_flag("--watch", arguments.watch, "Then follow it to its end");
  add_order("cancel", &Cancel, "Checkpoint a job and end it")
      .add_flag("--now", arguments.skip_checkpoint, "Do not wait for a checkpoint");
  menu.AddForJob("delete", &Delete, "Forget a job that has ended, and remove its files");
}

void AddVolumeCommands(const Menu& menu) {
  Arguments& arguments = menu.arguments;
  menu.Add("cp", &Copy, "Copy files and folders to or from the volume; run it again to resume")
      .add_option("PATHS", arguments.paths, "SOURCE... DESTINATION, with volume:PATH on one side")
      ->required();
  CLI::App& list = menu.Add("ls", &ListVolume, "List a folder on the volume");
  list.add_option("PATH", arguments.paths, "Default its root")->expected(0, 1);
  CLI::App& remove = menu.Add("rm", &RemoveFromVolume, "Remove files from the volume");
  remove.add_option("PATHS", arguments.paths, "On the volume")->required();
  for (CLI::App* command : {&list, &remove})
    command->add_flag("-r,--recursive", arguments.recursive, "With all that is in a folder");
}

void AddWorkers(const Menu& menu) {
  Arguments& arguments = menu.arguments;
  CLI::App& workers = menu.Add("workers", &Workers, "List the connected workers");
  workers.add_option("--cordon", arguments.cordon, "Keep this worker, and its GPU, from all work")
      ->type_name("NAME");
  workers.add_option("--uncordon", arguments.uncordon, "Let it back in")
      ->type_name("NAME")
      ->excludes("--cordon");
}

// A job's name may look like a path, but then a cluster is named.
bool NamesFolder(const Arguments& arguments, bool cluster_named) {
  std::error_code error;
  const Path path = arguments.job;
  if (!arguments.coordinator.empty()) return false;
  if (!cluster_named) return path.has_parent_path() || std::filesystem::exists(path, error);
  return std::filesystem::exists(JobFolder{path}.history(), error) ||
         std::filesystem::is_regular_file(path, error);
}

Status Dispatch(const std::string& name, Command command, Arguments arguments) {
  if (name == "run") {
    return arguments.coordinator.empty()
               ? Run(arguments)
               : Invalid("`run` works on this machine, and takes no --coordinator");
  }
  const char* variable = std::getenv("HALFSTEP_COORDINATOR");
  const bool cluster_named =
      !arguments.coordinator.empty() || (variable != nullptr && *variable != '\0');
  if (name == "explain" && NamesFolder(arguments, cluster_named)) return ExplainFolder(arguments);
  if (name == "doctor") {
    if (arguments.doctor_workers > 0 && !cluster_named)
      return Invalid("--workers is for a cluster, but none is named");
    if (!cluster_named || (arguments.device != "auto" && arguments.coordinator.empty()))
      return Doctor(arguments);
    command = &ExamineCluster;
  }
  if (arguments.dry_run) command = nullptr;
  const auto probe = arguments.dry_run  ? &ShowPlan
                     : name == "verify" ? &Verify
                     : name == "bench"  ? &Bench
                                        : &Generate;
  if (command == nullptr && !cluster_named) return probe(nullptr, arguments);
  if (arguments.device != "auto" || arguments.threads > 0)
    return Invalid("--device and --threads are for this machine, but a cluster is named");

  if (arguments.coordinator.empty() && variable != nullptr) arguments.coordinator = variable;
  HS_ASSIGN_OR_RETURN(
      const Address address,
      Address::Parse(arguments.coordinator.empty() ? kDefaultCoordinator : arguments.coordinator));
  HS_ASSIGN_OR_RETURN(Connection connection, Connection::Open(address, arguments.credentials));
  // If it is not there, the first call says why.
  connection.AwaitCoordinator(std::chrono::seconds(2));
  return command == nullptr ? probe(&connection, arguments) : command(connection, arguments);
}

int Main(int argc, char** argv) {
  CLI::App app("Trains language models in mixed precision.", "halfstep");
  app.footer(
      "Exit status: 0 done; 1 the job failed or the service was unreachable;\n"
      "2 the command or the job file is wrong; 130 `run` was interrupted.");
  app.require_subcommand(0, 1);
  Arguments arguments;
  Command command = nullptr;
  AddClusterFlags(app, arguments);
  AddRun(app, arguments);
  const Menu menu{app, arguments, command};
  AddJobCommands(menu);
  AddOrders(menu);
  AddVolumeCommands(menu);
  AddWorkers(menu);
  AddProbes(app, arguments);
  AddDoctor(app, arguments);
  if (const std::optional<int> exit_status = ParseCommandLine(app, argc, argv)) return *exit_status;
  if (app.get_subcommands().empty()) {
    std::fputs(app.help().c_str(), stderr);
    return 2;
  }
  const std::string name = app.get_subcommands().front()->get_name();
  Status status = Dispatch(name, command, arguments);
  // What `run` makes is in its folder.
  if (std::ferror(stdout) != 0 && name != "run")
    status.Update(absl::UnavailableError("cannot write to standard output"));
  const int exit_status = Conclude(app.get_name(), status);
  return absl::IsCancelled(status) && name == "run" ? 130 : exit_status;
}

}  // namespace
}  // namespace halfstep::cli

int main(int argc, char** argv) { return halfstep::cli::Main(argc, argv); }
