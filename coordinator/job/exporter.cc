#include "coordinator/job/exporter.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace halfstep::coordinator {
namespace {

// The names come from a worker, and are later deleted.
std::vector<v1::ExportedFile> PlainFiles(
    const google::protobuf::RepeatedPtrField<v1::ExportedFile>& files) {
  constexpr int kMaxFiles = 256;
  std::vector<v1::ExportedFile> plain;
  for (const v1::ExportedFile& file : files) {
    if (std::ssize(plain) < kMaxFiles && !Path(file.name()).has_parent_path() &&
        !file.name().starts_with('.') && !file.name().empty())
      plain.push_back(file);
  }
  return plain;
}

}  // namespace

std::vector<int64_t> CheckpointsToAverage(const TrainingView& training,
                                          const CheckpointIndex& index) {
  std::vector<int64_t> steps;
  for (auto saved = index.steps().rbegin();
       saved != index.steps().rend() &&
       std::ssize(steps) < training.spec.checkpoint().average_last();
       ++saved) {
    // One that a command or a fault brought about must not change the model.
    if (IsScheduledCheckpoint(training, *saved)) steps.push_back(*saved);
  }
  return steps;
}

bool ExportsBest(const TrainingView& training, const CheckpointIndex& index) {
  const int64_t step = training.state.step();
  const bool wants_best =
      OutOfPatience(training) || (training.spec.script().exports_best() && IsComplete(training));
  return wants_best && training.spec.checkpoint().average_last() <= 1 &&
         index.best().value_or(step) != step;
}

std::vector<int64_t> SourcesOfExport(const TrainingView& training, const CheckpointIndex& index) {
  if (ExportsBest(training, index)) return {index.best().value_or(0)};
  // Without the last step's checkpoint, the mean would leave out what the job has learnt since.
  if (!IsComplete(training) || index.saved_step() != training.state.step()) return {};
  std::vector<int64_t> steps = CheckpointsToAverage(training, index);
  if (steps.size() == 1) steps.clear();
  return steps;
}

Exporter::Exporter(const store::v1::JobRecord& record)
    : model_files_(record.job().exported_files().begin(), record.job().exported_files().end()),
      adapter_files_(record.job().adapter_files().begin(), record.job().adapter_files().end()) {
  if (record.has_exported_loss()) model_loss_ = record.exported_loss();
  if (record.job().has_export_source()) model_source_ = record.job().export_source();
}

void Exporter::WriteTo(store::v1::JobRecord& record) const {
  record.clear_exported_loss();
  if (model_loss_) record.set_exported_loss(*model_loss_);
  record.mutable_job()->clear_export_source();
  if (model_source_) *record.mutable_job()->mutable_export_source() = *model_source_;
  record.mutable_job()->mutable_exported_files()->Assign(model_files_.begin(), model_files_.end());
  record.mutable_job()->mutable_adapter_files()->Assign(adapter_files_.begin(),
                                                        adapter_files_.end());
}

std::optional<int64_t> Exporter::chosen_step() const {
  if (!staged_source_ || !staged_source_->is_chosen()) return std::nullopt;
  return staged_source_->checkpoints(0);
}

void Exporter::OnFolderRead(bool has_model) {
  model_loss_ = has_model ? std::optional(model_loss_.value_or(0)) : std::nullopt;
}

std::optional<Exporter::Refusal> Exporter::Check(int64_t step, double loss,
                                                 bool validation_is_finite) {
  // A model that is merely worse than the last may be what its owner wants. The margin lets one
  // that has barely begun pass, since random weights score a little worse than a uniform guess.
  constexpr double kMargin = 1.1;
  const bool ruined = model_loss_ && loss > kMargin * std::max(guessing_loss_, *model_loss_);
  const bool broken = !std::isfinite(loss) || ruined;
  if (!broken && (validation_is_finite || !has_model())) {
    passed_ = {step, loss};
    return std::nullopt;
  }
  return Refusal{
      Error(StatusCode::kAborted, "the weights of step {} were not exported, since {}{}; {}", step,
            !broken ? "their validation loss is not finite"
            : std::isfinite(loss)
                ? fmt::format("their loss of {:.3g} is worse than a guess's", loss)
                : "their loss is not finite",
            has_model() ? ", and the earlier model stays" : "",
            broken ? "lower optimizer.lr" : "look at data.valid, or set precision.recipe to bf16"),
      broken};
}

void Exporter::Begin(Path staging, bool is_final, std::optional<v1::ExportSource> source) {
  HS_CHECK(state_ == State::kIdle);
  state_ = State::kWriting;
  staging_ = std::move(staging);
  is_final_ = is_final;
  staged_source_ = std::move(source);
}

void Exporter::CutShort() {
  if (state_ == State::kWriting) state_ = State::kIdle;
}

Commit Exporter::BeginCommit(const worker::v1::Saved& saved, Path destination) {
  state_ = State::kCommitting;
  staged_files_ = PlainFiles(saved.exported_files());
  staged_adapter_files_ = PlainFiles(saved.adapter_files());
  return {.staging = staging_,
          .destination = std::move(destination),
          .exported_files = model_files_,
          .adapter_files = adapter_files_};
}

void Exporter::Finish(bool committed) {
  state_ = State::kIdle;
  if (!committed) return;
  model_files_ = staged_files_;
  adapter_files_ = staged_adapter_files_;
  model_source_ = staged_source_;
  model_loss_ = passed_ ? passed_->loss : 0;
}

}  // namespace halfstep::coordinator
