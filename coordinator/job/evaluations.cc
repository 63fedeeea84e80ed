#include "coordinator/job/evaluations.h"

#include <algorithm>
#include <cmath>

#include "common/text.h"
#include "coordinator/job/ending.h"
#include "coordinator/training/step_planner.h"
#include "coordinator/training/validation.h"

namespace halfstep::coordinator {

void StartEvaluation(Transaction& tx, worker::v1::EvaluateTask task) {
  if (const std::optional<int32_t> limit = tx.job.settings.evaluation_limit()) {
    task.set_micro_size(std::min(task.micro_size(), *limit));
    task.set_sample_limit(*limit);
  }
  worker::v1::Plan plan;
  *plan.mutable_evaluate() = std::move(task);
  tx.StartTask(std::move(plan));
}

void StartValidation(Transaction& tx, const std::vector<int64_t>& average) {
  const JobParts& job = tx.job;
  worker::v1::EvaluateTask task = PlanValidation(job.training());
  task.set_hypotheses(job.folder.hypotheses(job.step(), !average.empty()));
  for (const int64_t saved : average) task.add_average(job.folder.checkpoint(saved));
  StartEvaluation(tx, std::move(task));
}

void OnValidated(Transaction& tx, const TaskOutcome& outcome) {
  v1::Event event;
  *event.mutable_validation() = tx.job.progress.OnValidated(tx.job.spec(), outcome.reports,
                                                            outcome.plan.evaluate().average_size());
  if (!std::isfinite(tx.Note(std::move(event)).validation().loss()))
    tx.Warn("the validation loss is not finite");
  tx.MarkProgress(outcome.plan.id());
}

void OnEvaluationShortOfMemory(Transaction& tx, const TaskOutcome& outcome) {
  JobParts& job = tx.job;
  // An engine may start with batches of its own choosing, so even micro-batches of 1 get a second
  // try.
  if (job.settings.evaluation_limit() == 1)
    return FailJob(tx, Annotate(outcome.error, "validation does not fit"));
  const int32_t limit = (outcome.plan.evaluate().micro_size() + 1) / 2;
  job.settings.LimitEvaluation(limit);
  job.watchdog.ForgiveGenerations();
  tx.Warn(fmt::format("validation takes {} at a time from here on, to save memory",
                      Count(limit, "sample")));
}

void StartSampling(Transaction& tx) {
  worker::v1::Plan plan;
  *plan.mutable_sample() = PlanSample(tx.job.training());
  tx.StartTask(std::move(plan));
}

void OnSampled(Transaction& tx, const TaskOutcome& outcome) {
  JobParts& job = tx.job;
  const v1::Generated& generated = outcome.reports.front().generated();
  const std::string failure = outcome.error.ok() ? generated.failure() : Message(outcome.error);
  if (failure.empty()) {
    v1::Event event;
    *event.mutable_sample() = DescribeSample(job.spec(), job.step(), generated);
    tx.Note(std::move(event));
  } else {
    tx.Warn(fmt::format("no sample at step {}: {}", job.step(), failure));
  }
  job.progress.OnSampled();
  tx.MarkProgress(outcome.plan.id());
}

void StartComparison(Transaction& tx) {
  worker::v1::Plan plan;
  plan.mutable_compare();
  tx.StartTask(std::move(plan));
}

}  // namespace halfstep::coordinator
