#include "coordinator/server/cluster_metrics.h"

#include <algorithm>
#include <array>

#include "common/job/words.h"

namespace halfstep::coordinator {
namespace {

struct CountedWarning {
  v1::WarningKind kind;
  const char* name;
  const char* help;
};

constexpr std::array kCountedWarnings = {
    CountedWarning{v1::WARNING_KIND_LOST_WORKER, "halfstep_lost_workers_total",
                   "Members that died, fell silent or held up the others."},
    CountedWarning{v1::WARNING_KIND_STALL, "halfstep_stalls_total",
                   "Tasks that made no progress in time."},
    CountedWarning{v1::WARNING_KIND_CHECKPOINT_FAILED, "halfstep_checkpoint_failures_total",
                   "Checkpoints that could not be written."},
    CountedWarning{v1::WARNING_KIND_EXPORT_FAILED, "halfstep_export_failures_total",
                   "Exports that could not be written."}};

}  // namespace

// The label `job` is Prometheus's own, for the scrape target.
ClusterMetrics::JobSeries::JobSeries(prometheus::Registry& registry, const v1::Job& job)
    : series(registry, {{"job_id", job.id()}, {"job_name", job.spec().name()}}),
      attempts(series, "halfstep_"),
      validation_loss(
          series.AddGauge("halfstep_validation_loss", "The last validation loss, in nats.")),
      checkpoint_step(series.AddGauge("halfstep_checkpoint_step", "The last checkpoint's step.")),
      underflow(series.AddGauge(
          "halfstep_underflow_ratio",
          "The share of activation gradients that were flushed, at the last sampled step.")),
      rollbacks(series.AddCounter("halfstep_rollbacks_total", "Returns to an earlier step.")),
      divergences(series.AddCounter("halfstep_divergences_total",
                                    "Times that replicas were found to differ.")),
      generation(
          series.AddGauge("halfstep_generation", "The number of the last set of workers to form.")),
      workers(series.AddGauge("halfstep_generation_workers", "The size of that set.")),
      segments(series) {
  for (const auto& [kind, name, help] : kCountedWarnings)
    warnings[kind] = &series.AddCounter(name, help);
  for (int number = v1::Cause_MIN + 1; number <= v1::Cause_MAX; ++number) {
    const auto cause = static_cast<v1::Cause>(number);
    faults[cause] =
        &series.AddCounter("halfstep_faults_total", "Attempts that were not applied, by cause.",
                           {{"cause", WordFor(cause)}});
  }
}

ClusterMetrics::ClusterMetrics(prometheus::Registry& registry)
    : registry_(registry),
      series_(registry, {}),
      free_workers_(
          series_.AddGauge("halfstep_workers", "Connected workers.", {{"state", "free"}})),
      busy_workers_(
          series_.AddGauge("halfstep_workers", "Connected workers.", {{"state", "busy"}})),
      cordoned_workers_(
          series_.AddGauge("halfstep_workers", "Connected workers.", {{"state", "cordoned"}})) {
  for (const v1::JobState state : {v1::JOB_STATE_QUEUED, v1::JOB_STATE_STARTING,
                                   v1::JOB_STATE_RUNNING, v1::JOB_STATE_PAUSED}) {
    jobs_by_state_[state] = &series_.AddGauge("halfstep_jobs", "Jobs that have not ended.",
                                              {{"state", WordFor(state)}});
  }
}

void ClusterMetrics::Observe(const v1::Job& job, const v1::Event& event) {
  if (HasEnded(job.state())) {
    jobs_.erase(job.id());
    return;
  }
  if (event.has_state()) return;  // So a job that only waits has no series.
  JobSeries& series = jobs_.try_emplace(job.id(), registry_, job).first->second;
  if (event.has_attempt()) series.attempts.Observe(event.attempt());
  if (event.attempt().has_underflow()) series.underflow.Set(event.attempt().underflow());
  if (const auto counter = series.faults.find(event.attempt().cause());
      counter != series.faults.end())
    counter->second->Increment();
  if (event.has_statistics()) series.segments.Observe(event.statistics());
  if (event.has_rollback()) series.rollbacks.Increment();
  if (event.has_divergence()) series.divergences.Increment();
  if (const auto counter = series.warnings.find(event.warning().kind());
      counter != series.warnings.end())
    counter->second->Increment();
  if (event.has_generation()) {
    series.generation.Set(static_cast<double>(event.generation().generation()));
    series.workers.Set(event.generation().workers());
  }
  if (event.has_validation()) series.validation_loss.Set(event.validation().loss());
  if (event.has_checkpoint())
    series.checkpoint_step.Set(static_cast<double>(event.checkpoint().step()));
}

void ClusterMetrics::Count(const Cluster& cluster) {
  const v1::ListWorkersResponse listed = cluster.ListWorkers();
  std::map<prometheus::Gauge*, double> counts = {
      {&free_workers_, 0}, {&busy_workers_, 0}, {&cordoned_workers_, 0}};
  for (const v1::Worker& worker : listed.workers())
    ++counts[!worker.job_id().empty() ? &busy_workers_
             : worker.cordoned()      ? &cordoned_workers_
                                      : &free_workers_];
  for (const auto& [gauge, count] : counts) gauge->Set(count);
  const std::vector<const v1::Job*> jobs = cluster.LiveJobs();
  for (const auto& [state, gauge] : jobs_by_state_) {
    gauge->Set(static_cast<double>(std::ranges::count(jobs, state, &v1::Job::state)));
  }
}

}  // namespace halfstep::coordinator
