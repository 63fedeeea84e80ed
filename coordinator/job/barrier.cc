#include "coordinator/job/barrier.h"

#include <algorithm>
#include <utility>

#include "common/spec/protocol.h"

namespace halfstep::coordinator {
namespace {

worker::v1::Report::ResultCase ResultFor(worker::v1::Plan::TaskCase task) {
  switch (task) {
    case worker::v1::Plan::kForm:
      return worker::v1::Report::kFormed;
    case worker::v1::Plan::kTrain:
      return worker::v1::Report::kTrained;
    case worker::v1::Plan::kEvaluate:
      return worker::v1::Report::kEvaluated;
    case worker::v1::Plan::kCompare:
      return worker::v1::Report::kCompared;
    case worker::v1::Plan::kSample:
      return worker::v1::Report::kGenerated;
    default:
      return worker::v1::Report::kSaved;
  }
}

// So that their sum over all ranks cannot overflow.
bool HasSoundCounts(const worker::v1::Report& report) {
  constexpr int64_t kMaxCount = int64_t{1} << 50;
  const auto are_counts = [](std::initializer_list<int64_t> counts) {
    return std::min(counts) >= 0 && std::max(counts) < kMaxCount;
  };
  const worker::v1::Scores& scores =
      report.has_trained() ? report.trained().scores() : report.evaluated();
  const worker::v1::Formed& formed = report.formed();
  return scores.weight() >= 0 && scores.weight() < kMaxCount &&
         scores.sums_size() <= kMaxNamedSums &&
         are_counts({formed.frozen_parameters(), formed.parameters(), formed.samples(),
                     formed.samples_per_pass(), formed.checkpoint_bytes()}) &&
         std::ranges::all_of(
             report.trained().segments(),
             [&](const worker::v1::SegmentStats& segment) {
               return are_counts({segment.nonzero(), segment.flushed()});
             });
}

Status ErrorIn(const worker::v1::Report& report, const worker::v1::Plan& plan) {
  if (report.result_case() == ResultFor(plan.task_case()) && HasSoundCounts(report) &&
      (report.has_digest() || !plan.has_compare()))
    return OkStatus();
  const bool defers = report.result_case() == worker::v1::Report::RESULT_NOT_SET &&
                      report.has_requests() && plan.has_train() && !plan.train().requests_heard();
  if (defers) return OkStatus();
  if (report.error().code() == 0) return absl::InternalError("its report does not fit the task");
  const Status error(static_cast<StatusCode>(report.error().code()), report.error().message());
  return report.error().unsupported() ? AsUnsupported(error) : error;
}

}  // namespace

Status Barrier::CheckInvariants() const {
  return state() == State::kDecided ? absl::InternalError("a decision was not sent") : OkStatus();
}

Barrier::State Barrier::state() const {
  return unsent_.has_decision() ? State::kDecided : open_ ? State::kCollecting : State::kIdle;
}

worker::v1::TaskId Barrier::TaskOf(int64_t generation, int64_t sequence) const {
  worker::v1::TaskId id = task_;
  id.set_generation(generation);
  id.set_sequence(sequence);
  return id;
}

void Barrier::Open(absl::Time now, const worker::v1::Plan& plan, int ranks,
                   bool copies_from_peers) {
  HS_CHECK(state() == State::kIdle);
  task_ = plan.id();
  open_ = {.plan = plan,
           .reports = std::vector<worker::v1::Report>(ranks),
           .copies_from_peers = copies_from_peers};
  start_ = now;
  missing_ = ranks;
}

bool Barrier::Expects(int rank, const worker::v1::TaskId& task) const {
  return open_ && SameTask(task, task_) && !HasReported(rank);
}

std::optional<TaskOutcome> Barrier::OnReport(absl::Time now, int rank, const std::string& name,
                                             worker::v1::Report report) {
  if (!Expects(rank, report.task())) return std::nullopt;
  TaskOutcome& outcome = *open_;
  Status error = ErrorIn(report, outcome.plan);
  outcome.reports[rank] = std::move(report);
  if (!error.ok() && !absl::IsInvalidArgument(error) && !absl::IsDataLoss(error))
    error = Annotate(error, fmt::format("worker {}", name));
  if (outcome.error.ok()) outcome.error_rank = rank;
  outcome.error.Update(error);
  // After an error the others may be waiting for this rank, and need new connections. Those who
  // write files never are, and the generation goes on afterwards.
  outcome.cut_short = !error.ok() && !outcome.plan.has_snapshot() && !outcome.plan.has_export_();
  if (--missing_ > 0 && !outcome.cut_short) return std::nullopt;
  outcome.elapsed = now - start_;
  return std::exchange(open_, std::nullopt);
}

void Barrier::Decide(worker::v1::Decision decision, const worker::v1::ProgressRecord& record) {
  *unsent_.mutable_decision() = std::move(decision);
  *unsent_.mutable_progress_record() = record;
}

worker::v1::Directive Barrier::TakeDecision() { return std::exchange(unsent_, {}); }

}  // namespace halfstep::coordinator
