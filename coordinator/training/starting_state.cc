#include "coordinator/training/starting_state.h"

#include <algorithm>
#include <tuple>

#include "common/spec/changes.h"
#include "common/spec/spec.h"
#include "common/storage/folder.h"
#include "coordinator/training/fault_policy.h"
#include "coordinator/training/loss_scaler.h"
#include "coordinator/training/validation.h"

namespace halfstep::coordinator {
namespace {

void CarryOverBestScore(const v1::JobSpec& spec, const StartingPoint& point,
                        store::v1::TrainingState& state) {
  const v1::JobSpec& before = point.checkpoint->spec();
  // Validation data is compared once a worker has read it, or by name if the checkpoint has no
  // checksum of it.
  const bool same_data = !state.valid_fingerprint().empty() ||
                         std::ranges::equal(before.data().valid(), spec.data().valid());
  if (!same_data || !StopsAlike(before, spec)) ForgetBestScore(state);
  if (same_data && spec.validate().has_patience() && StopsByLoss(spec) && StopsAtMinimum(spec) &&
      !state.has_best_score() && point.lowest_loss != nullptr) {
    state.set_best_score(point.lowest_loss->validation_loss());
    state.set_best_step(point.lowest_loss->step());
  }
}

// A checkpoint of an earlier release goes on under today's reading of its data and its schedule.
void AdoptDataRules(const v1::JobSpec& spec, const worker::v1::Formed& formed,
                    store::v1::TrainingState& state, std::vector<std::string>& notes) {
  if (formed.data_rules_matter() && state.data_fingerprint() != formed.data_fingerprint()) {
    state.set_data_fingerprint(formed.data_fingerprint());
    notes.push_back(fmt::format(
        "data.train gives other tokens than it did under the release that began this job, which "
        "misread some data; from step {} on the job has the corrected reading",
        state.step() + 1));
  }
  if (const std::string& kind = spec.schedule().kind(); kind == "linear" || kind == "cosine") {
    notes.push_back(fmt::format(
        "the release that began this job ran the {} schedule one step ahead; from step {} on the "
        "job has the corrected rates",
        kind, state.step() + 1));
  }
  state.set_data_rules(kDataRules);
}

Status CompareFingerprints(const store::v1::TrainingState& state,
                           const worker::v1::Formed& formed) {
  if (state.data_fingerprint() != formed.data_fingerprint()) {
    return Invalid(
        "data.train is not the text that the job began with, or its tokenizer is another (the "
        "checksum is {}, not {}); give every worker that text, or use a new folder",
        formed.data_fingerprint(), state.data_fingerprint());
  }
  if (state.frozen_fingerprint() != formed.frozen_fingerprint()) {
    return Invalid(
        "model.pretrained does not have the frozen weights that the job began with; give every "
        "worker that model, or use a new folder");
  }
  if (state.config_fingerprint() != formed.config_fingerprint()) {
    return Invalid(
        "the config.json of model.pretrained describes another model than the job began with; give "
        "every worker the first one, or use a new folder");
  }
  if (state.valid_fingerprint() != formed.valid_fingerprint()) {
    return Invalid(
        "data.valid is not the text that the job's other workers have; give every worker that "
        "text, or pause the job and resume it");
  }
  return OkStatus();
}

}  // namespace

store::v1::TrainingState StartingState(const v1::JobSpec& spec, const store::v1::Setbacks& setbacks,
                                       const StartingPoint& point) {
  const store::v1::Manifest* checkpoint = point.checkpoint;
  store::v1::TrainingState state =
      checkpoint != nullptr ? checkpoint->state() : store::v1::TrainingState();
  // Someone who changes the policy or its start wants that scale, not the old one.
  const auto start = [](const v1::LossScaleSpec& scale) {
    return std::tuple(scale.policy(), scale.initial(), scale.multiplies());
  };
  const bool same_start =
      checkpoint != nullptr && start(checkpoint->spec().loss_scale()) == start(spec.loss_scale());
  const LossScaler scaler(spec.loss_scale());
  *state.mutable_scaler() = same_start ? scaler.Adopt(state.scaler()) : scaler.Initial();
  if (!state.has_wire_scaler())
    *state.mutable_wire_scaler() = LossScaler(WireScaleSpec()).Initial();
  state.set_attempt(std::max(state.attempt(), point.highest_attempt));
  if (checkpoint == nullptr) {
    state.set_data_rules(kDataRules);
    state.set_model_rules(kModelRules);
  } else {
    CarryOverBestScore(spec, point, state);
  }
  // A script that asked to stop stays stopped, unless the job is given another length.
  if (state.has_requests() && checkpoint != nullptr &&
      (checkpoint->spec().steps() != spec.steps() || checkpoint->spec().epochs() != spec.epochs()))
    state.mutable_requests()->clear_stop();
  BeginBatch(setbacks, state);
  return state;
}

Status CheckInputs(const v1::JobSpec& spec, const worker::v1::Formed& formed, bool first_load,
                   store::v1::TrainingState& state, std::vector<std::string>& notes) {
  if (state.data_fingerprint().empty()) {
    state.set_data_fingerprint(formed.data_fingerprint());
    state.set_frozen_fingerprint(formed.frozen_fingerprint());
  }
  if (state.data_rules() < kDataRules) AdoptDataRules(spec, formed, state, notes);
  if (state.config_fingerprint().empty()) state.set_config_fingerprint(formed.config_fingerprint());
  if (state.valid_fingerprint().empty()) state.set_valid_fingerprint(formed.valid_fingerprint());
  if (first_load && state.valid_fingerprint() != formed.valid_fingerprint()) {
    if (state.has_best_score())
      notes.emplace_back("the validation data has changed, so the best score starts again");
    ForgetBestScore(state);
    state.clear_validation_loss();
    state.set_valid_fingerprint(formed.valid_fingerprint());
  }
  return CompareFingerprints(state, formed);
}

}  // namespace halfstep::coordinator
