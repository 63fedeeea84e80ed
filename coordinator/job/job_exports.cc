// What a Job exports, and what it checks first.

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/spec/spec.h"
#include "coordinator/job/job.h"
#include "coordinator/training/evidence.h"

namespace halfstep::coordinator {

std::vector<int64_t> Job::CheckpointsToAverage() const {
  std::vector<int64_t> steps;
  for (auto saved = ledger_.steps().rbegin();
       saved != ledger_.steps().rend() && std::ssize(steps) < spec().checkpoint().average_last();
       ++saved) {
    // One that a command or a fault brought about must not change the model.
    if (training_->IsScheduledCheckpoint(*saved)) steps.push_back(*saved);
  }
  return steps;
}

bool Job::ExportsBest() const {
  return training_->out_of_patience() && spec().checkpoint().average_last() <= 1 &&
         ledger_.best().value_or(step()) != step();
}

bool Job::ModelIsOnlyCopyOfBest() const {
  const int64_t best = training_->state().best_step();
  return training_->out_of_patience() && record_.has_exported_loss() && best > 0 &&
         view().exported_step() == best && !ledger_.steps().contains(best);
}

void Job::KeepModel(Context& context, bool final) {
  job().mutable_pending()->clear_export_();
  Warn(context,
       fmt::format("the best checkpoint, at step {}, is gone, so the model that was exported from "
                   "it stays as it is",
                   view().exported_step()),
       final ? v1::WARNING_KIND_UNSPECIFIED : v1::WARNING_KIND_EXPORT_FAILED);
  final ? End(context, v1::JOB_STATE_SUCCEEDED) : Save(context);
  Proceed(context);
}

std::vector<int64_t> Job::SourcesOfExport() const {
  if (ExportsBest()) return {ledger_.best().value_or(0)};
  // Without the last step's, the mean would leave out what the job has learnt since.
  if (!training_->complete() || saved_step() != step()) return {};
  std::vector<int64_t> steps = CheckpointsToAverage();
  if (steps.size() == 1) steps.clear();
  return steps;
}

// An attempt shows whether the weights before it were sound, but none follows the last update.
void Job::StartWeightCheck(Context& context) {
  constexpr int32_t kMaxSamples = 16;
  worker::v1::EvaluateTask task = training_->NextValidation();
  task.set_training_samples(std::min(spec().batch().size(), kMaxSamples));
  StartEvaluation(context, std::move(task));
}

void Job::OnWeightsChecked(Context& context, const Crew::Outcome& outcome) {
  const worker::v1::Scores scores = SumScores(outcome.reports);
  const double loss =
      scores.loss_sum() / static_cast<double>(std::max<int64_t>(1, scores.tokens()));
  const v1::ValidationEvent& validation = view().progress().validation();
  const bool replaces = record_.has_exported_loss();
  // A model that is merely worse than the last may be what its owner wants. The margin lets one
  // that has barely begun pass, since random weights score a little worse than a uniform guess.
  constexpr double kMargin = 1.1;
  const bool ruined =
      replaces && loss > kMargin * std::max(guessing_loss_, record_.exported_loss());
  const bool broken = !std::isfinite(loss) || ruined;
  const bool fails_validation = replaces && Validates(spec()) && validation.step() == step() &&
                                !std::isfinite(validation.loss());
  if (!broken && !fails_validation) {
    passed_check_ = {step(), loss};
    return;
  }
  const Status why = Error(
      StatusCode::kAborted, "the weights of step {} were not exported, since {}{}; {}", step(),
      !broken               ? "their validation loss is not finite"
      : std::isfinite(loss) ? fmt::format("their loss of {:.3g} is worse than a guess's", loss)
                            : "their loss is not finite",
      replaces ? ", and the earlier model stays" : "",
      broken ? "lower optimizer.lr" : "look at data.valid, or set precision.recipe to bf16");
  if (Halting() || !training_->complete()) {
    job().mutable_pending()->clear_export_();
    Warn(context, Message(why), v1::WARNING_KIND_EXPORT_FAILED);
    return Save(context);
  }
  record_.set_doubts_weights(broken);
  End(context, v1::JOB_STATE_FAILED, why);
}

void Job::StartExport(Context& context, bool final) {
  const worker::v1::TaskId task = crew_.next_task();
  export_is_final_ = final;
  export_staging_ = folder().staging(task.generation(), task.sequence());
  std::vector<int64_t> sources = SourcesOfExport();
  if (const int wanted = spec().checkpoint().average_last();
      final && !awaits_disk_ && wanted > std::max<int64_t>(1, std::ssize(sources))) {
    Warn(context,
         fmt::format(
             "checkpoint.average_last is {}, but the model is {}; lower checkpoint.every_steps",
             wanted,
             sources.empty() ? "the last weights alone"
                             : fmt::format("the mean of the {} that there are", sources.size())));
  }
  if (IsSplit(spec()) && sources.empty()) {
    if (saved_step() != step()) {
      OnExportEnded(
          context,
          absl::ResourceExhaustedError(
              "a model that is split is exported from a checkpoint, and none could be written"));
      return Proceed(context);
    }
    if (step() > 0) sources.push_back(step());
  }
  worker::v1::Plan plan;
  plan.mutable_export_()->set_staging(export_staging_);
  for (const int64_t saved : sources)
    plan.mutable_export_()->add_average(folder().checkpoint(saved));
  crew_.Start(context, std::move(plan));
}

void Job::CommitExport(Context& context, const worker::v1::Saved& saved) {
  constexpr int kMaxFiles = 32;
  disk_work_ = DiskWork::kExport;
  Commit commit{view().id(), export_staging_, folder().model()};
  commit.exported_files = {view().exported_files().begin(), view().exported_files().end()};
  staged_files_.clear();
  for (const v1::ExportedFile& file : saved.exported_files()) {
    if (std::ssize(staged_files_) < kMaxFiles && !Path(file.name()).has_parent_path() &&
        !file.name().starts_with('.') && !file.name().empty())
      staged_files_.push_back(file);
  }
  context.effects.emplace_back(std::move(commit));
}

void Job::OnExportEnded(Context& context, const Status& status) {
  if (pending().export_()) job().mutable_pending()->clear_export_();
  if (status.ok()) {
    if (export_is_final_) WarnOfDrillsLeft(context);
    job().mutable_exported_files()->Assign(staged_files_.begin(), staged_files_.end());
    record_.set_exported_loss(passed_check_ ? passed_check_->loss : 0);
    v1::Event event;
    event.mutable_export_()->set_step(training_ && ExportsBest() ? SourcesOfExport().front()
                                                                 : step());
    Note(context, std::move(event));
    return export_is_final_ ? End(context, v1::JOB_STATE_SUCCEEDED) : Save(context);
  }
  context.effects.emplace_back(Retire{export_staging_, folder().trash()});
  const Status error = Annotate(status, "cannot export the model");
  if (!export_is_final_) {
    Warn(context, Message(error), v1::WARNING_KIND_EXPORT_FAILED);
    return Save(context);
  }
  if (absl::IsResourceExhausted(status) && step() != saved_step())
    return AwaitDisk(context, Message(error), v1::WARNING_KIND_EXPORT_FAILED);
  End(context, v1::JOB_STATE_FAILED, error);
}

}  // namespace halfstep::coordinator
