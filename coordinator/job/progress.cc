#include "coordinator/job/progress.h"

#include <utility>

#include "common/storage/folder.h"
#include "coordinator/training/starting_state.h"
#include "coordinator/training/validation.h"

namespace halfstep::coordinator {

Progress::Progress(worker::v1::ProgressRecord record,
                   const google::protobuf::Timestamp& submit_time)
    : record_(std::move(record)) {
  record_.set_submit_time_nanos(submit_time.seconds() * 1'000'000'000 + submit_time.nanos());
}

Status Progress::CheckInvariants() const {
  if (weights() > WeightVersion::Of(record_.written()))
    return absl::InternalError("the progress record has weights from after it was written");
  if (training_ && training_->state.step() != step())
    return absl::InternalError("the progress record is not at the training's step");
  return OkStatus();
}

void Progress::Continue(const v1::JobSpec& spec) {
  if (!training_) training_ = {record_.state(), {spec.steps()}};
}

void Progress::Restart(const v1::JobSpec& spec, store::v1::TrainingState state) {
  training_ = {std::move(state), {spec.steps()}, /*awaits_first_load=*/true};
}

void Progress::ClearWeights() {
  record_.clear_update();
  record_.clear_digest();
  record_.clear_events();
}

void Progress::ExpectLoad(const worker::v1::TaskId& task) {
  ClearWeights();
  *record_.mutable_update()->mutable_task() = task;
}

void Progress::ForgetWeights() {
  Deactivate();
  ClearWeights();
}

void Progress::Mark(const worker::v1::TaskId& task, const worker::v1::TimeRecord& time) {
  *record_.mutable_time() = time;
  *record_.mutable_written() = task;
  if (training_) *record_.mutable_state() = training_->state;
}

bool Progress::IsGenuine(const worker::v1::ProgressRecord& theirs, int64_t generation) const {
  const WeightVersion written = WeightVersion::Of(theirs.written());
  const WeightVersion weights = WeightVersion::Of(theirs.update().task());
  return theirs.submit_time_nanos() == record_.submit_time_nanos() &&
         written.generation <= generation && weights > WeightVersion() && weights <= written &&
         IsSound(theirs.state()) && theirs.state().has_wire_scaler();
}

void Progress::Adopt(const worker::v1::ProgressRecord& theirs) {
  Deactivate();
  record_ = theirs;
}

Status Progress::UseInputs(const v1::JobSpec& spec, const worker::v1::Formed& formed,
                           std::vector<std::string>& notes) {
  HS_RETURN_IF_ERROR(CheckInputs(spec, formed, std::exchange(training_->awaits_first_load, false),
                                 training_->state, notes));
  HS_ASSIGN_OR_RETURN(training_->length,
                      MeasureRun(spec, formed.samples(), training_->state.step()));
  return OkStatus();
}

void Progress::ForgetRanks() {
  if (training_->state.has_trouble()) training_->state.mutable_trouble()->clear_suspect_rank();
}

void Progress::OnVerdict(const Judgement& judgement, std::vector<v1::Event> lines) {
  training_->state = judgement.state;
  record_.clear_events();
  for (v1::Event& line : lines) *record_.add_events() = std::move(line);
  if (judgement.decision.verdict() != v1::VERDICT_APPLY) return;
  *record_.mutable_update() = judgement.decision;
  record_.clear_digest();
}

v1::ValidationEvent Progress::OnValidated(const v1::JobSpec& spec, Reports reports, int averaged) {
  return RecordValidation(spec, reports, averaged, training_->state);
}

void Progress::OnRequested(Reports reports) { RecordRequests(reports, training_->state); }

void Progress::OnCompared(std::optional<uint64_t> digest,
                          const std::vector<uint64_t>& later_digests) {
  if (digest) record_.set_digest(*digest);
  record_.mutable_later_digests()->Assign(later_digests.begin(), later_digests.end());
}

}  // namespace halfstep::coordinator
