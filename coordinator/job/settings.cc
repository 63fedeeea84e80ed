#include "coordinator/job/settings.h"

#include <algorithm>
#include <utility>

#include "common/arithmetic.h"
#include "common/spec/amendment.h"
#include "common/spec/changes.h"
#include "common/spec/spec.h"

namespace halfstep::coordinator {

Settings::Settings(const store::v1::JobRecord& record)
    // A job that an earlier release stored lacks the defaults of the keys that came later.
    : stored_({.spec = ResolveSpec(record.job().spec()).value_or(record.job().spec()),
               .chooses_micro_size = record.chooses_micro_size()}) {
  Stored& stored = stored_.Edit();
  if (record.job().pending().has_spec()) stored.pending = record.job().pending().spec();
  stored.pending_by = record.job().pending().spec_by();
  if (record.has_fallback()) stored.fallback = record.fallback();
}

void Settings::WriteTo(store::v1::JobRecord& record) const {
  *record.mutable_job()->mutable_spec() = stored_->spec;
  record.mutable_job()->mutable_pending()->clear_spec();
  record.mutable_job()->mutable_pending()->clear_spec_by();
  if (stored_->pending) {
    *record.mutable_job()->mutable_pending()->mutable_spec() = *stored_->pending;
    record.mutable_job()->mutable_pending()->set_spec_by(stored_->pending_by);
  }
  record.clear_fallback();
  if (stored_->fallback) *record.mutable_fallback() = *stored_->fallback;
  record.set_chooses_micro_size(stored_->chooses_micro_size);
}

Settings::State Settings::state() const {
  return stored_->pending ? State::kPending : stored_->fallback ? State::kTrial : State::kConfirmed;
}

StatusOr<Changes> Settings::Propose(const v1::Amendment& amendment, int64_t reached_step,
                                    int64_t saved_step, const std::string& by) {
  Stored& stored = stored_.Edit();
  const v1::JobSpec& before = stored.pending ? *stored.pending : stored.spec;
  HS_ASSIGN_OR_RETURN(v1::JobSpec next, Amend(before, amendment));
  for (const FieldChange& change : ListChanges(before, next)) {
    if (change.needs == ChangeNeeds::kNothing) continue;
    return Invalid(
        "`set` cannot make the change {}; pause the job and use `resume --set`, with "
        "`--from-step 0` if its checkpoints cannot carry on",
        change.Text());
  }
  if (next.has_steps() && next.steps() < reached_step && next.steps() != before.steps())
    return Invalid("steps is {}, but the job has come to step {}; raise steps", next.steps(),
                   reached_step);
  HS_ASSIGN_OR_RETURN(next, CarryOn(before, next, saved_step));
  Changes changes = DescribeChanges(before, next);
  if (changes.empty()) return changes;
  if (amendment.set().batch().has_micro_size()) stored.chooses_micro_size = false;
  stored.pending = std::move(next);
  stored.pending_by = by;
  return changes;
}

StatusOr<Changes> Settings::ApplyPending(int64_t saved_step) {
  Stored& stored = stored_.Edit();
  HS_ASSIGN_OR_RETURN(
      v1::JobSpec next,
      CarryOn(stored.spec, *std::exchange(stored.pending, std::nullopt), saved_step));
  Changes changes = DescribeChanges(stored.spec, next);
  Replace(std::move(next), /*goes_on=*/true, saved_step > 0);
  return changes;
}

StatusOr<Changes> Settings::Resume(const v1::ResumeJobRequest& request, int64_t from_step,
                                   bool has_checkpoint,
                                   absl::FunctionRef<Status(const v1::JobSpec&)> check) {
  Stored& stored = stored_.Edit();
  HS_ASSIGN_OR_RETURN(v1::JobSpec next,
                      ResolveSpec(request.has_spec() ? request.spec() : stored.spec));
  HS_ASSIGN_OR_RETURN(next, Amend(std::move(next), request.amendment()));
  if (from_step > 0) {
    HS_ASSIGN_OR_RETURN(next, CarryOn(stored.spec, next, from_step));
  }
  HS_RETURN_IF_ERROR(check(next));
  Changes changes = DescribeChanges(stored.spec, next);
  if (request.spec().batch().has_micro_size() || request.amendment().set().batch().has_micro_size())
    stored.chooses_micro_size = false;
  Replace(std::move(next), /*goes_on=*/false, has_checkpoint);
  return changes;
}

void Settings::Replace(v1::JobSpec next, bool goes_on, bool has_checkpoint) {
  Stored& stored = stored_.Edit();
  // With nothing to lose, the next `resume` is better off building on this one.
  if (!stored.fallback && (goes_on || has_checkpoint))
    *stored.fallback.emplace().mutable_spec() = stored.spec;
  if (stored.fallback) stored.fallback->set_goes_on(goes_on);
  stored.spec = std::move(next);
}

Settings::Reversal Settings::FallBack() {
  Stored& stored = stored_.Edit();
  const std::optional<store::v1::Fallback> fallback = std::exchange(stored.fallback, std::nullopt);
  if (!fallback) return {};
  const v1::JobSpec tried = std::exchange(stored.spec, fallback->spec());
  return {DescribeChanges(stored.spec, tried), fallback->goes_on()};
}

Status Settings::CarryOnFrom(const store::v1::Manifest& checkpoint) {
  Stored& stored = stored_.Edit();
  HS_ASSIGN_OR_RETURN(stored.spec,
                      CarryOn(checkpoint.spec(), stored.spec, checkpoint.state().step()));
  return OkStatus();
}

Status Settings::FitToWorkers(Reports reports) {
  Stored& stored = stored_.Edit();
  const worker::v1::Formed& formed = reports.front().formed();
  v1::JobSpec merged = formed.defaults();
  merged.MergeFrom(stored.spec);
  StatusOr<v1::JobSpec> resolved = ResolveSpec(std::move(merged));
  if (!resolved.ok())
    return Error(StatusCode::kInternal, "a worker chose bad defaults: {}",
                 Message(resolved.status()));
  stored.spec = *std::move(resolved);

  const int64_t workers = std::ssize(reports);
  v1::BatchSpec& batch = *stored.spec.mutable_batch();
  const int32_t before = batch.has_micro_size() ? batch.micro_size() : batch.size();
  if (!batch.has_micro_size()) stored.chooses_micro_size = true;
  // Other micro-batches would regroup an exact sum, and so change its bits.
  const bool may_shrink = stored.chooses_micro_size && !SumsExactly(stored.spec);
  if (may_shrink && CeilDiv(batch.size(), before) < SharesOfBatch(stored.spec, workers))
    batch.clear_micro_size();
  FinishSpec(workers, formed.samples_per_pass(), stored.spec);
  batch.set_micro_size(std::min(batch.micro_size(), before));
  for (const worker::v1::Report& report : reports) {
    if (const int32_t fitting = report.formed().fitting_micro_size(); fitting > 0 && may_shrink)
      batch.set_micro_size(std::min(batch.micro_size(), fitting));
  }
  return OkStatus();
}

std::string Settings::SaveMemory(const Judgement& judgement) {
  Stored& stored = stored_.Edit();
  if (!judgement.micro_size) {
    stored.spec.mutable_model()->set_recompute(true);
    return "model.recompute is on";
  }
  stored.spec.mutable_batch()->set_micro_size(*judgement.micro_size);
  return fmt::format("batch.micro_size is {}", *judgement.micro_size);
}

}  // namespace halfstep::coordinator
