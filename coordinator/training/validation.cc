#include "coordinator/training/validation.h"

#include <algorithm>
#include <cmath>

#include "common/spec/spec.h"
#include "common/text.h"
#include "coordinator/training/scores.h"

namespace halfstep::coordinator {
namespace {

void TrackBestScore(const v1::JobSpec& spec, const Totals& totals,
                    store::v1::TrainingState& state) {
  const double score = totals.Find(StoppingMetric(spec)).value_or(NAN);
  const bool beats = !state.has_best_score() || (StopsAtMinimum(spec) ? score < state.best_score()
                                                                      : score > state.best_score());
  const bool is_best = beats && std::isfinite(score);
  if (is_best) {
    state.set_best_score(score);
    state.set_best_step(state.step());
  }
  state.set_stale_validations(is_best ? 0 : state.stale_validations() + 1);
}

}  // namespace

v1::ValidationEvent RecordValidation(const v1::JobSpec& spec, Reports reports, int averaged,
                                     store::v1::TrainingState& state) {
  const Totals totals = TotalScores(reports);
  v1::ValidationEvent validation;
  validation.set_step(state.step());
  ShowScores(spec, totals, validation);
  if (averaged > 0) {
    validation.set_averaged(averaged);
    state.set_averaged_step(state.step());
    return validation;
  }
  state.set_validated_step(state.step());
  state.clear_validation_loss();
  if (std::isfinite(totals.loss)) state.set_validation_loss(totals.loss);
  if (!spec.validate().has_patience()) {
    if (reports.front().requests().best()) state.set_best_step(state.step());
    return validation;
  }
  TrackBestScore(spec, totals, state);
  if (state.stale_validations() >= spec.validate().patience()) validation.set_stops(true);
  return validation;
}

void RecordRequests(Reports reports, store::v1::TrainingState& state) {
  state.set_requests_step(state.step());
  state.clear_requests();
  for (const worker::v1::Report& report : reports)
    state.mutable_requests()->MergeFrom(report.requests());
}

void ForgetBestScore(store::v1::TrainingState& state) {
  state.clear_best_score();
  state.clear_best_step();
  state.clear_stale_validations();
}

v1::SampleEvent DescribeSample(const v1::JobSpec& spec, int64_t step,
                               const v1::Generated& generated) {
  constexpr size_t kMaxBytes = 8 << 10;
  v1::SampleEvent sample;
  sample.set_step(step);
  for (int i = 0; i < std::min(generated.texts_size(), spec.sample().prompts_size()); ++i) {
    v1::Answer& answer = *sample.add_answers();
    answer.set_prompt(Abridge(spec.sample().prompts(i), kMaxBytes));
    answer.set_text(Abridge(generated.texts(i), kMaxBytes));
  }
  return sample;
}

}  // namespace halfstep::coordinator
