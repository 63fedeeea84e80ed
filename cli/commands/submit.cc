// `halfstep submit`.

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/local/script_command.h"
#include "cli/render/display.h"
#include "cli/rpc/job_watch.h"
#include "cli/rpc/upload_advice.h"
#include "common/spec/fault_text.h"
#include "common/spec/job_file.h"
#include "common/spec/plan_text.h"

namespace halfstep::cli {
namespace {

struct SubmitOptions {
  std::string job;  // The job file.
  std::vector<std::string> overrides;
  std::string idempotency_key;
  std::string folder;
  bool watch = false;

  bool dry_run = false;
  // What a dry run plans for; 0 for what is there.
  int plan_workers = 0;
  int64_t gpu_bytes = 0;
  int64_t cpu_bytes = 0;
};

std::string PlanText(const v1::ProbeResult& result) {
  const v1::MemoryPlan& plan = result.plan();
  const auto size = [](int64_t bytes) { return FormatBytes(static_cast<double>(bytes)); };
  std::vector<Row> rows = {{"STAGE", "SEGMENTS", "WORKERS", "STATE", "ACTIVATIONS", "PEAK"}};
  for (const v1::StagePlan& stage : plan.stages()) {
    rows.push_back({std::to_string(rows.size() - 1),
                    fmt::format("{} to {}", stage.first_segment(), stage.last_segment()),
                    std::to_string(plan.workers() / plan.stages_size()), size(stage.state_bytes()),
                    size(stage.peak_bytes() - stage.state_bytes()), size(stage.peak_bytes())});
  }
  return fmt::format(
      "{}: {} parameters on {}, each with {} for tensors\nmicro-batches of {}, {} "
      "recomputation{}\n{}",
      Printable(result.spec().name()), Thousands(static_cast<double>(plan.parameters())),
      Count(plan.workers(), "worker"), size(plan.usable_bytes()), plan.micro_size(),
      plan.recompute() ? "with" : "without",
      result.spec().workers().shard_optimizer()
          ? "; " + ShardsText(plan.shards(), plan.workers() / plan.stages_size() / plan.shards())
          : "",
      Table(std::move(rows)));
}

Status ShowPlan(const GlobalOptions& global, const SubmitOptions& options) {
  HS_ASSIGN_OR_RETURN(Prober prober,
                      OpenProber(global, {.job = options.job, .overrides = options.overrides}));
  HS_ASSIGN_OR_RETURN(v1::Probe probe, prober.Prepare());
  v1::PlanProbe& request = *probe.mutable_plan();
  request.set_workers(options.plan_workers);
  if (Connection* cluster = prober.connection(); cluster != nullptr && options.plan_workers == 0) {
    HS_ASSIGN_OR_RETURN(const v1::ListWorkersResponse connected, cluster->ListWorkers());
    request.set_workers(connected.workers_size());
  }
  if (options.gpu_bytes > 0) request.set_gpu_bytes(options.gpu_bytes);
  if (options.cpu_bytes > 0) request.set_cpu_bytes(options.cpu_bytes);
  HS_ASSIGN_OR_RETURN(const v1::ProbeResult result, prober.Run(probe));
  global.json ? PrintJson(ToJson(result.plan())) : Print(PlanText(result));
  return CheckFits(result.plan());
}

Status RunSubmit(const GlobalOptions& global, const SubmitOptions& options) {
  if (IsScript(options.job)) {
    return Invalid(
        "a script submits its own job: start `python {}` on each worker, with "
        "HALFSTEP_COORDINATOR and HALFSTEP_JOB=NAME set",
        options.job);
  }
  if (options.dry_run) return ShowPlan(global, options);
  HS_ASSIGN_OR_RETURN(Connection connection, Connect(global));
  HS_ASSIGN_OR_RETURN(const JobFile file, ReadJobFile(options.job, options.overrides));
  for (const std::string& note : file.notes) Remark(note);
  HS_RETURN_IF_ERROR(CheckDataIsOnVolume(connection, options.job, file.spec));
  v1::SubmitJobRequest request;
  *request.mutable_spec() = file.spec;
  request.set_idempotency_key(options.idempotency_key);
  request.set_folder(options.folder);
  HS_ASSIGN_OR_RETURN(v1::Job job, connection.Submit(request));
  return AnnounceJob(connection, std::move(job), {.json = global.json, .watch = options.watch});
}

void AddDryRun(CLI::App& submit, SubmitOptions& options) {
  CLI::Option* dry_run =
      submit
          .add_flag("--dry-run", options.dry_run,
                    "Only print what memory each worker would need; this needs no cluster")
          ->excludes("--watch");
  submit
      .add_option("--workers", options.plan_workers,
                  "Plan for this many workers; default the number connected")
      ->check(CLI::Range(1, 4096))
      ->needs(dry_run);
  const auto add_memory = [&](const char* name, int64_t& bytes, const char* help) {
    return submit.add_option(name, bytes, help)
        ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
        ->check(CLI::PositiveNumber.description(""))
        ->type_name("SIZE")
        ->needs(dry_run);
  };
  add_memory("--gpu-memory", options.gpu_bytes, "Plan for GPUs of this size, as in 80GB");
  add_memory("--cpu-memory", options.cpu_bytes, "Plan for CPU workers with this much each")
      ->excludes("--gpu-memory");
}

}  // namespace

void AddSubmitCommand(CommandRegistry& registry) {
  const auto [command, options] =
      registry.Add("submit", "Queue a job on a cluster, and print its id", &RunSubmit);
  registry.AddGlobalFlags(command);
  AddJobFile(command, options.job, options.overrides);
  command.add_option("--idempotency-key", options.idempotency_key,
                     "A repeat with this key returns the same job");
  command
      .add_option("--folder", options.folder,
                  "The job's folder on the volume; the job resumes from any archive of that folder")
      ->type_name("DIR");
  command.add_flag("--watch", options.watch, "Then follow the job until it ends");
  AddDryRun(command, options);
}

}  // namespace halfstep::cli
