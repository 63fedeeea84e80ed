#include "coordinator/server/job_metrics.h"

#include <algorithm>
#include <array>

#include "common/spec/goodput.h"
#include "common/spec/protocol.h"
#include "common/spec/words.h"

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

JobMetrics::JobMetrics(prometheus::Registry& registry, const v1::Job& job)
    : series_(registry, LabelsOf(job)),
      attempts_(series_, "halfstep_"),
      segments_(series_),
      min_scale_(
          series_.AddGauge("halfstep_loss_scale_min",
                           "The least loss scale in the two minutes up to the last attempt.")),
      max_scale_(
          series_.AddGauge("halfstep_loss_scale_max",
                           "The greatest loss scale in the two minutes up to the last attempt.")),
      total_steps_(
          series_.AddGauge("halfstep_final_step", "The step at which the job will be done.")),
      validation_loss_(
          series_.AddGauge("halfstep_validation_loss", "The last validation loss, in nats.")),
      checkpoint_step_(series_.AddGauge("halfstep_checkpoint_step", "The last checkpoint's step.")),
      checkpoint_time_(
          series_.AddGauge("halfstep_checkpoint_timestamp_seconds",
                           "When the job last committed a checkpoint, or loaded one, or began.")),
      underflow_(series_.AddGauge(
          "halfstep_underflow_ratio",
          "The share of activation gradients that were flushed, at the last sampled step.")),
      generation_(series_.AddGauge("halfstep_generation",
                                   "The number of the last set of workers to form.")),
      workers_(series_.AddGauge("halfstep_generation_workers", "The size of that set.")),
      peak_flops_(
          series_.AddGauge("halfstep_peak_flops",
                           "The most operations a second that the job's devices can do together.")),
      operations_(
          series_.AddCounter("halfstep_operations_total",
                             "Operations in the matrix products and attention of applied steps.")),
      applied_seconds_(series_.AddCounter("halfstep_applied_seconds_total",
                                          "Time in attempts that were applied.")),
      rollbacks_(series_.AddCounter("halfstep_rollbacks_total", "Returns to an earlier step.")),
      divergences_(series_.AddCounter("halfstep_divergences_total",
                                      "Times that replicas were found to differ.")),
      spikes_(
          series_.AddCounter("halfstep_spikes_total", "Jumps in the loss or the gradient norm.")),
      diverging_(series_.AddGauge("halfstep_diverging",
                                  "1 while the loss has not recovered from a spike in time.")),
      miscalculations_(series_.AddCounter("halfstep_miscalculations_total",
                                          "Times that the same work gave different results.")),
      slow_workers_(
          series_.AddGauge("halfstep_slow_workers",
                           "The job's workers that are persistently slower than their peers.")),
      frozen_workers_(series_.AddCounter("halfstep_frozen_workers_total",
                                         "Members that were dropped for sending nothing.")),
      lost_shards_(series_.AddCounter("halfstep_lost_shards_total",
                                      "Times that the last copy of a shard was lost.")),
      shard_copies_(series_.AddGauge(
          "halfstep_shard_copies",
          "The fewest workers that hold any one shard; 0 if the job has no shards.")) {
  for (const auto& [part, seconds] : PartsOf(job.progress().goodput())) {
    times_[part] = &series_.AddCounter("halfstep_job_seconds_total",
                                       "The job's time by the wall clock, by what it went to.",
                                       {{"part", std::string(part)}});
    times_[part]->Increment(seconds);
  }
  for (const auto& [kind, name, help] : kCountedWarnings)
    warnings_[kind] = &series_.AddCounter(name, help);
  for (int number = v1::Cause_MIN + 1; number <= v1::Cause_MAX; ++number) {
    const auto cause = static_cast<v1::Cause>(number);
    faults_[cause] =
        &series_.AddCounter("halfstep_faults_total", "Attempts that were not applied, by cause.",
                            {{"cause", WordFor(cause)}});
  }
  for (const char* phase : {"forward", "backward", "reduce", "update", "barrier"})
    phases_[phase] = &series_.AddCounter("halfstep_phase_seconds_total",
                                         "A worker's mean time in each phase of its attempts.",
                                         {{"phase", phase}});
  if (!job.checkpoints().empty())
    checkpoint_step_.Set(static_cast<double>(*job.checkpoints().rbegin()));
  if (job.progress().has_validation()) ObserveValidation(job.progress().validation());
  checkpoint_time_.Set(static_cast<double>(
      (job.has_checkpoint_time() ? job.checkpoint_time() : job.submit_time()).seconds()));
}

void JobMetrics::ObserveScale(absl::Time time, double scale) {
  recent_scales_[scale] = time;
  const auto is_old = [&](const auto& entry) { return entry.second < time - kDipMemory; };
  std::erase_if(recent_scales_, is_old);
  min_scale_.Set(recent_scales_.begin()->first);
  max_scale_.Set(recent_scales_.rbegin()->first);
}

void JobMetrics::ObserveValidation(const v1::ValidationEvent& validation) {
  validation_loss_.Set(validation.loss());
  for (const auto& [name, value] : validation.metrics()) {
    if (std::ssize(named_) >= kMaxNamedSums && !named_.contains(name)) continue;
    prometheus::Gauge*& gauge = named_[name];
    if (gauge == nullptr)
      gauge = &series_.AddGauge("halfstep_validation_metric",
                                "The last validation's value of a metric that a script names.",
                                {{"name", name}});
    gauge->Set(value);
  }
  if (!validation.has_bleu()) return;
  for (const auto& [unit, score] :
       {std::pair("words", validation.bleu()), {"subwords", validation.subword_bleu()}}) {
    prometheus::Gauge*& gauge = bleu_[unit];
    if (gauge == nullptr)
      gauge = &series_.AddGauge("halfstep_validation_bleu",
                                "The last validation's BLEU, from 0 to 100.", {{"unit", unit}});
    gauge->Set(score);
  }
}

void JobMetrics::ObserveQuietFaults(const v1::Job& job, const v1::Event& event) {
  if (event.has_spike()) spikes_.Increment();
  if (event.has_spike_outcome()) diverging_.Set(event.spike_outcome().recovered() ? 0 : 1);
  if (event.rollback().has_passed_over()) diverging_.Set(0);
  if (event.has_miscalculation()) miscalculations_.Increment();
  if (event.has_frozen_worker()) frozen_workers_.Increment();
  if (event.has_generation()) shard_copies_.Set(event.generation().shard_copies());
  if (event.has_lost_shard()) {
    shard_copies_.Set(std::min<double>(shard_copies_.Value(), event.lost_shard().copies_left()));
    if (event.lost_shard().copies_left() == 0) lost_shards_.Increment();
  }
  if (const v1::StragglerEvent& straggler = event.straggler(); event.has_straggler()) {
    slow_names_.insert(straggler.worker());
    if (straggler.action() == "recovered") slow_names_.erase(straggler.worker());
  }
  std::erase_if(slow_names_, [&](const std::string& name) {
    return std::ranges::count(job.workers(), name) == 0;
  });
  slow_workers_.Set(static_cast<double>(slow_names_.size()));
}

void JobMetrics::Observe(const v1::Job& job, const v1::Event& event) {
  ObserveQuietFaults(job, event);
  for (const auto& [part, total] : PartsOf(job.progress().goodput()))
    times_.at(part)->Increment(std::max(0.0, total - times_.at(part)->Value()));
  const auto seconds = static_cast<double>(event.time().seconds());
  if (const v1::AttemptEvent& attempt = event.attempt(); event.has_attempt()) {
    attempts_.Observe(attempt);
    // A step in FP32 has no scale to speak of.
    if (!attempt.has_recipe())
      ObserveScale(absl::FromUnixSeconds(event.time().seconds()), attempt.loss_scale());
    if (attempt.verdict() == v1::VERDICT_APPLY) applied_seconds_.Increment(attempt.seconds());
    if (attempt.has_underflow()) underflow_.Set(attempt.underflow());
    if (const auto counter = faults_.find(attempt.cause()); counter != faults_.end())
      counter->second->Increment();
    phases_.at("barrier")->Increment(attempt.barrier_seconds());
  }
  if (event.has_statistics()) segments_.Observe(event.statistics());
  if (event.has_rollback()) rollbacks_.Increment();
  if (event.has_divergence()) divergences_.Increment();
  if (const auto counter = warnings_.find(event.warning().kind()); counter != warnings_.end())
    counter->second->Increment();
  if (event.has_validation()) ObserveValidation(event.validation());
  if (event.has_checkpoint()) {
    checkpoint_step_.Set(static_cast<double>(event.checkpoint().step()));
    checkpoint_time_.Set(seconds);
  }
  if (!event.has_generation()) return;
  generation_.Set(static_cast<double>(event.generation().generation()));
  workers_.Set(event.generation().workers());
  total_steps_.Set(static_cast<double>(job.progress().total_steps()));
  // Until now it had nothing to lose, however long it had waited.
  if (event.generation().step() == (job.checkpoints().empty() ? 0 : *job.checkpoints().rbegin()))
    checkpoint_time_.Set(seconds);
}

void JobMetrics::Observe(const StepMetrics& step_metrics) {
  const worker::v1::StepTimings& timings = step_metrics.timings;
  phases_.at("forward")->Increment(timings.forward_seconds());
  phases_.at("backward")->Increment(timings.backward_seconds());
  phases_.at("reduce")->Increment(timings.reduce_seconds());
  phases_.at("update")->Increment(timings.update_seconds());
  if (timings.peak_flops() > 0) peak_flops_.Set(timings.peak_flops());
  if (step_metrics.applied) operations_.Increment(timings.operations());
  const bool has_room =
      stragglers_.size() < kMaxStragglerLabels || stragglers_.contains(step_metrics.straggler);
  const auto [entry, is_new] =
      stragglers_.try_emplace(has_room ? step_metrics.straggler : "(others)");
  if (is_new) {
    entry->second = &series_.AddCounter(
        "halfstep_straggler_seconds_total",
        "By how much a worker's passes outlasted the median's, when they were the longest.",
        {{"worker", entry->first}});
  }
  entry->second->Increment(step_metrics.lag_seconds);
}

}  // namespace halfstep::coordinator
