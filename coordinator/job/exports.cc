#include "coordinator/job/exports.h"

#include <algorithm>
#include <cmath>

#include "common/spec/spec.h"
#include "coordinator/job/attempts.h"
#include "coordinator/job/checkpoints.h"
#include "coordinator/job/ending.h"
#include "coordinator/job/evaluations.h"
#include "coordinator/training/scores.h"
#include "coordinator/training/step_planner.h"

namespace halfstep::coordinator {

void StartWeightCheck(Transaction& tx) {
  constexpr int32_t kMaxSamples = 16;
  worker::v1::EvaluateTask task = PlanValidation(tx.job.training());
  task.set_training_samples(std::min(tx.job.spec().batch().size(), kMaxSamples));
  StartEvaluation(tx, std::move(task));
}

void OnWeightsChecked(Transaction& tx, const TaskOutcome& outcome) {
  JobParts& job = tx.job;
  const Totals totals = TotalScores(outcome.reports);
  const v1::ValidationEvent& validation = job.history.progress().validation();
  const bool bad_validation =
      Validates(job.spec()) && validation.step() == job.step() && !std::isfinite(validation.loss());
  const std::optional<Exporter::Refusal> refusal =
      job.exporter.Check(job.step(), totals.weight > 0 ? totals.loss : 0, !bad_validation);
  if (!refusal) return;
  if (const JobFacts facts = job.Facts(); IsHalting(facts) || !facts.complete) {
    job.lifecycle.Clear(Lifecycle::Command::kExport);
    tx.Warn(Message(refusal->why), v1::WARNING_KIND_EXPORT_FAILED);
    return;
  }
  job.lifecycle.SetDoubtsWeights(refusal->broken);
  FailJob(tx, refusal->why);
}

void StartExport(Transaction& tx, bool is_final) {
  JobParts& job = tx.job;
  const worker::v1::TaskId task = job.barrier.NextTask();
  const std::optional<int64_t> chosen = job.lifecycle.export_step();
  std::vector<int64_t> sources =
      chosen ? std::vector{*chosen} : SourcesOfExport(job.training(), job.checkpoints);
  std::optional<v1::ExportSource> source;
  if (job.spec().has_script() || chosen) {
    source.emplace().set_worker(job.members().front().name);
    source->set_is_chosen(chosen.has_value());
    source->mutable_checkpoints()->Assign(sources.begin(), sources.end());
  }
  job.exporter.Begin(job.folder.staging(task.generation(), task.sequence()), is_final,
                     std::move(source));
  if (const int wanted = job.spec().checkpoint().average_last();
      is_final && !job.checkpointer.awaits_disk() &&
      wanted > std::max<int64_t>(1, std::ssize(sources))) {
    tx.Warn(fmt::format(
        "checkpoint.average_last is {}, but the model is {}; lower checkpoint.every_steps", wanted,
        sources.empty() ? "the last weights alone"
                        : fmt::format("the mean of the {} that there are", sources.size())));
  }
  if (chosen && !job.checkpoints.steps().contains(*chosen))
    return OnExportEnded(
        tx, Error(StatusCode::kNotFound, "the checkpoint at step {} is gone", *chosen));
  if (IsSplit(job.spec()) && sources.empty()) {
    if (job.checkpoints.saved_step() != job.step()) {
      return OnExportEnded(
          tx,
          absl::ResourceExhaustedError(
              "a model that is split is exported from a checkpoint, and none could be written"));
    }
    if (job.step() > 0) sources.push_back(job.step());
  }
  worker::v1::Plan plan;
  plan.mutable_export_()->set_staging(job.exporter.staging());
  for (const int64_t saved : sources)
    plan.mutable_export_()->add_average(job.folder.checkpoint(saved));
  tx.StartTask(std::move(plan));
}

void CommitExport(Transaction& tx, const worker::v1::Saved& saved) {
  Commit commit = tx.job.exporter.BeginCommit(saved, tx.job.folder.model());
  commit.job_id = tx.job.id;
  commit.adapter_destination = tx.job.folder.adapter();
  tx.Emit(std::move(commit));
}

void OnExportEnded(Transaction& tx, const Status& status) {
  JobParts& job = tx.job;
  const bool is_final = job.exporter.is_final();
  const std::optional<int64_t> chosen = job.exporter.chosen_step();
  job.lifecycle.Clear(Lifecycle::Command::kExport);
  job.exporter.Finish(status.ok());
  if (status.ok()) {
    if (is_final) WarnOfDrillsLeft(tx);
    const bool is_best = job.progress.active() && ExportsBest(job.training(), job.checkpoints);
    v1::Event event;
    event.mutable_export_()->set_step(
        chosen.value_or(is_best ? job.checkpoints.best().value_or(0) : job.step()));
    tx.Note(std::move(event));
    if (is_final) EndJob(tx, v1::JOB_STATE_SUCCEEDED);
    return;
  }
  tx.Emit(Retire{job.exporter.staging(), job.folder.trash()});
  const Status error = Annotate(status, "cannot export the model");
  if (!is_final) {
    tx.Warn(Message(error), v1::WARNING_KIND_EXPORT_FAILED);
  } else if (absl::IsResourceExhausted(status) && job.step() != job.checkpoints.saved_step()) {
    AwaitDisk(tx, Message(error), v1::WARNING_KIND_EXPORT_FAILED);
  } else {
    FailJob(tx, error);
  }
}

void KeepModel(Transaction& tx, bool is_final) {
  tx.job.lifecycle.Clear(Lifecycle::Command::kExport);
  tx.Warn(
      fmt::format("the best checkpoint, at step {}, is gone, so the model that was exported from "
                  "it stays as it is",
                  tx.job.history.exported_step()),
      is_final ? v1::WARNING_KIND_UNSPECIFIED : v1::WARNING_KIND_EXPORT_FAILED);
  if (is_final) EndJob(tx, v1::JOB_STATE_SUCCEEDED);
}

}  // namespace halfstep::coordinator
