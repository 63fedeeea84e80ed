#include "coordinator/core/probes.h"

#include <algorithm>
#include <cmath>

#include "common/job/protocol.h"
#include "common/job/spec.h"
#include "common/text.h"

namespace halfstep::coordinator {

StatusOr<v1::Probe> Probes::Resolve(v1::Probe probe) {
  HS_ASSIGN_OR_RETURN(*probe.mutable_spec(), ResolveProbeSpec(probe.spec()));
  if (probe.kind_case() == v1::Probe::KIND_NOT_SET)
    return Invalid("the probe has neither verify nor bench");
  for (const auto& [name, tolerance] :
       {std::pair("atol", probe.verify().atol()), {"rtol", probe.verify().rtol()}}) {
    if (!std::isfinite(tolerance) || tolerance < 0)
      return Invalid("{} is {}, but must be finite and not negative", name, tolerance);
  }
  if (const double seconds = probe.bench().seconds();
      std::isnan(seconds) || seconds < 0 || seconds > 600)
    return Invalid("seconds is {}, but must be from 0 to 600", seconds);
  if (probe.checkpoint().size() > 4096 || Printable(probe.checkpoint()) != probe.checkpoint())
    return Invalid("the checkpoint's path has a control character or over 4,096 bytes");
  return probe;
}

int64_t Probes::Add(v1::ProbeTask task) {
  waiting_[++last_number_] = std::move(task);
  results_[last_number_];
  return last_number_;
}

std::vector<int64_t> Probes::Waiting() const {
  std::vector<int64_t> numbers;
  numbers.reserve(waiting_.size());
  for (const auto& [number, task] : waiting_) numbers.push_back(number);
  return numbers;
}

void Probes::Refuse(int64_t number, const Status& why) {
  waiting_.erase(number);
  results_[number] = why;
}

void Probes::Start(Context& context, int64_t number, WorkerId worker, const v1::Worker& info) {
  Running& running = running_[worker] = {.number = number, .worker = info};
  running.task.set_job_id(fmt::format("probe-{}", number));
  Send send{.to = {worker}};
  v1::Plan& plan = *send.message.mutable_directive()->mutable_plan();
  *plan.mutable_id() = running.task;
  *plan.mutable_probe() = std::move(waiting_.extract(number).mapped());
  context.effects.emplace_back(std::move(send));
}

void Probes::OnReport(Context& context, WorkerId worker, const v1::Report& report) {
  const Running& running = running_.at(worker);
  if (!SameTask(report.task(), running.task)) return;
  Release(context, worker);
  if (report.error().code() == static_cast<int>(StatusCode::kInvalidArgument))
    return End(worker, Invalid("{}", report.error().message()));
  if (!report.has_probed())
    return End(worker, Error(StatusCode::kAborted, "worker {}: {}", running.worker.name(),
                             report.error().message()));
  v1::ProbeResult result = report.probed();
  result.set_worker(running.worker.name());
  result.set_device(fmt::format("{} ({})", running.worker.device_kind(), running.worker.device()));
  End(worker, std::move(result));
}

void Probes::OnWorkerLost(WorkerId worker) {
  if (Holds(worker))
    End(worker,
        Error(StatusCode::kAborted, "worker {} was lost", running_.at(worker).worker.name()));
}

void Probes::Forget(Context& context, int64_t number) {
  results_.erase(number);
  waiting_.erase(number);
  const auto running = std::ranges::find_if(
      running_, [&](const auto& entry) { return entry.second.number == number; });
  if (running == running_.end()) return;
  Release(context, running->first);
  running_.erase(running);
}

void Probes::Release(Context& context, WorkerId worker) const {
  Send release{.to = {worker}};
  release.message.mutable_directive()->set_release(running_.at(worker).task.job_id());
  context.effects.emplace_back(std::move(release));
}

void Probes::End(WorkerId worker, StatusOr<v1::ProbeResult> result) {
  results_[running_.at(worker).number] = std::move(result);
  running_.erase(worker);
}

std::optional<StatusOr<v1::ProbeResult>> Probes::Peek(int64_t number) const {
  return results_.at(number);
}

}  // namespace halfstep::coordinator
