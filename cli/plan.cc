// `halfstep submit --dry-run`.

#include "cli/display.h"
#include "cli/prober.h"
#include "common/spec/json.h"
#include "common/spec/plan_text.h"

namespace halfstep::cli {
namespace {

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
      "recomputation\n{}",
      Printable(result.spec().name()), Thousands(static_cast<double>(plan.parameters())),
      Count(plan.workers(), "worker"), size(plan.usable_bytes()), plan.micro_size(),
      plan.recompute() ? "with" : "without", Table(std::move(rows)));
}

}  // namespace

Status ShowPlan(Connection* cluster, const Arguments& arguments) {
  Prober prober(cluster, arguments);
  HS_ASSIGN_OR_RETURN(v1::Probe probe, prober.Prepare());
  v1::PlanProbe& wish = *probe.mutable_plan();
  wish.set_workers(arguments.plan_workers);
  if (cluster != nullptr && arguments.plan_workers == 0) {
    HS_ASSIGN_OR_RETURN(const v1::ListWorkersResponse connected, cluster->ListWorkers());
    wish.set_workers(connected.workers_size());
  }
  if (arguments.gpu_bytes > 0) wish.set_gpu_bytes(arguments.gpu_bytes);
  if (arguments.cpu_bytes > 0) wish.set_cpu_bytes(arguments.cpu_bytes);
  HS_ASSIGN_OR_RETURN(const v1::ProbeResult result, prober.Run(probe));
  arguments.json ? PrintJson(ToJson(result.plan())) : Print(PlanText(result));
  return CheckFits(result.plan());
}

}  // namespace halfstep::cli
