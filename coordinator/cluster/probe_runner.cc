#include "coordinator/cluster/probe_runner.h"

#include <algorithm>
#include <cmath>

#include "common/spec/engines.h"
#include "common/spec/protocol.h"
#include "common/spec/spec.h"
#include "common/text.h"

namespace halfstep::coordinator {

StatusOr<v1::Probe> ProbeRunner::Resolve(v1::Probe probe) {
  if (probe.has_doctor()) {
    if (probe.doctor().workers() < 0)
      return Invalid("workers is {}, but must not be negative", probe.doctor().workers());
    probe.clear_spec();
    return probe;
  }
  HS_ASSIGN_OR_RETURN(*probe.mutable_spec(), ResolveProbeSpec(probe.spec()));
  if (probe.kind_case() == v1::Probe::KIND_NOT_SET)
    return Invalid("the probe says nothing to do, such as verify or bench");
  if (constexpr int kMaxSamples = 100;
      probe.has_preview() &&
      (probe.preview().samples() < 1 || probe.preview().samples() > kMaxSamples))
    return Invalid("samples is {}, but must be from 1 to {}", probe.preview().samples(),
                   kMaxSamples);
  if ((probe.has_preview() || probe.has_prepare()) && probe.spec().data().train().empty())
    return Invalid("data.train is required");
  if (probe.has_evaluate() && !Validates(probe.spec()))
    return Invalid("the job has no validation data; set data.valid or data.valid_fraction");
  if (probe.plan().memory_case() != v1::PlanProbe::MEMORY_NOT_SET &&
      probe.plan().gpu_bytes() <= 0 && probe.plan().cpu_bytes() <= 0)
    return Invalid("the memory to plan for must be above 0");
  if (probe.has_generate()) {
    constexpr int kMaxPrompts = 10'000;
    Status status;
    ResolveSample(*probe.mutable_generate(), "", kMaxPrompts, status);
    HS_RETURN_IF_ERROR(status);
    if (probe.generate().has_every_steps() || probe.generate().has_per_epoch())
      return Invalid("every_steps and per_epoch are for jobs");
  }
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

int64_t ProbeRunner::Add(worker::v1::ProbeTask task) {
  waiting_[++last_number_] = std::move(task);
  results_[last_number_];
  return last_number_;
}

std::vector<int64_t> ProbeRunner::Waiting() const {
  std::vector<int64_t> numbers;
  numbers.reserve(waiting_.size());
  for (const auto& [number, task] : waiting_) numbers.push_back(number);
  return numbers;
}

void ProbeRunner::Refuse(int64_t number, const Status& why) {
  waiting_.erase(number);
  results_[number] = why;
}

void ProbeRunner::Start(Context& context, int64_t number,
                        const std::map<WorkerId, v1::Worker>& workers) {
  Running& running = running_[number] = {.workers = workers};
  running.task.set_job_id(fmt::format("probe-{}", number));
  worker::v1::ProbeTask task = std::move(waiting_.extract(number).mapped());
  running.may_decline = task.probe().may_decline() && !EngineByKeys(task.probe().spec());
  task.set_size(static_cast<int32_t>(workers.size()));
  for (const auto& [id, info] : workers) {
    borrowers_[id] = number;
    Send send{.to = {id}};
    worker::v1::Plan& plan = *send.message.mutable_directive()->mutable_plan();
    *plan.mutable_id() = running.task;
    *plan.mutable_probe() = task;
    context.effects.emplace_back(std::move(send));
    task.set_rank(task.rank() + 1);
  }
}

void ProbeRunner::OnMessage(Context& context, WorkerId worker,
                            const worker::v1::ConnectRequest& message) {
  const Running& running = running_.at(borrowers_.at(worker));
  if (SameTask(message.report().task(), running.task))
    return OnReport(context, worker, message.report());
  if (!BelongsTo(message.rendezvous(), running.task)) return;
  Send send;
  for (const auto& [id, info] : running.workers) {
    if (id != worker) send.to.push_back(id);
  }
  *send.message.mutable_rendezvous() = message.rendezvous();
  context.effects.emplace_back(std::move(send));
}

void ProbeRunner::OnReport(Context& context, WorkerId worker, const worker::v1::Report& report) {
  const int64_t number = borrowers_.at(worker);
  Running& running = running_.at(number);
  const v1::Worker& info = running.workers.at(worker);
  if (report.error().unsupported() && running.may_decline) {
    v1::ProbeResult declined;
    declined.set_declined(report.error().message());
    return End(context, number, std::move(declined));
  }
  if (report.error().code() == static_cast<int>(StatusCode::kInvalidArgument))
    return End(context, number, Invalid("{}", report.error().message()));
  if (!report.has_probed())
    return End(context, number,
               Error(StatusCode::kAborted, "worker {}: {}", info.name(), report.error().message()));
  v1::ProbeResult& own = running.results[worker] = report.probed();
  own.set_worker(info.name());
  own.set_device(fmt::format("{} ({})", info.device_kind(), info.device()));
  for (int i = 0; i < own.checkup().findings_size(); ++i)
    own.mutable_checkup()->mutable_findings(i)->set_worker(info.name());
  if (running.results.size() < running.workers.size()) return;
  v1::ProbeResult all;
  for (const auto& [id, result] : running.results) all.MergeFrom(result);
  End(context, number, std::move(all));
}

void ProbeRunner::OnWorkerLost(Context& context, WorkerId worker) {
  const auto borrower = borrowers_.extract(worker);
  if (!borrower) return;
  const v1::Worker lost = running_.at(borrower.mapped()).workers.extract(worker).mapped();
  End(context, borrower.mapped(),
      Error(StatusCode::kAborted,
            "worker {} was lost before it answered; check that its machine has enough memory, and "
            "try again",
            lost.name()));
}

void ProbeRunner::Forget(Context& context, int64_t number) {
  if (running_.contains(number)) End(context, number, absl::CancelledError(""));
  results_.erase(number);
  waiting_.erase(number);
}

void ProbeRunner::End(Context& context, int64_t number, StatusOr<v1::ProbeResult> result) {
  results_[number] = std::move(result);
  const Running running = std::move(running_.extract(number).mapped());
  Send release;
  for (const auto& [id, info] : running.workers) {
    release.to.push_back(id);
    borrowers_.erase(id);
  }
  release.message.mutable_directive()->set_release(running.task.job_id());
  context.effects.emplace_back(std::move(release));
}

std::optional<StatusOr<v1::ProbeResult>> ProbeRunner::Peek(int64_t number) const {
  return results_.at(number);
}

}  // namespace halfstep::coordinator
