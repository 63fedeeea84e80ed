#include "coordinator/web/curves.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "common/spec/protocol.h"

namespace halfstep::coordinator {
namespace {

constexpr size_t kMaxBuckets = 8192;
constexpr int64_t kMaxPoints = 600;
constexpr std::array kSeriesNames = {"loss",      "validation", "loss_scale",
                                     "grad_norm", "lr",         "throughput"};
constexpr std::array kMarkNames = {"overflow", "spike", "lost_worker", "checkpoint", "rollback"};

}  // namespace

void Curves::Extent::Add(double value) {
  // So that no sum overflows either.
  if (std::abs(value) < 1e100) Merge({value, value, value, 1});
}

void Curves::Extent::Merge(const Extent& other) {
  *this = {std::min(low, other.low), std::max(high, other.high), sum + other.sum,
           count + other.count};
}

void Curves::Bucket::Merge(const Bucket& other) {
  last_step = std::max(last_step, other.last_step);
  for (size_t i = 0; i < series.size(); ++i) series[i].Merge(other.series[i]);
  for (size_t i = 0; i < marks.size(); ++i) marks[i] += other.marks[i];
}

std::string Curves::Bucket::AsJson() const {
  std::string text = fmt::format(R"({{"step":{})", last_step);
  for (size_t i = 0; i < series.size(); ++i) {
    if (const Extent& one = series[i]; one.count > 0)
      fmt::format_to(std::back_inserter(text), R"(,"{}":[{:.6g},{:.6g},{:.6g}])", kSeriesNames[i],
                     one.low, one.sum / static_cast<double>(one.count), one.high);
  }
  std::vector<std::string> counts;
  for (size_t i = 0; i < marks.size(); ++i) {
    if (marks[i] > 0) counts.push_back(fmt::format(R"("{}":{})", kMarkNames[i], marks[i]));
  }
  return text +
         (counts.empty() ? "}" : fmt::format(R"(,"marks":{{{}}}}})", fmt::join(counts, ",")));
}

Curves::Bucket& Curves::At(int64_t step) {
  for (; buckets_.size() >= kMaxBuckets; ++shift_) {
    std::map<int64_t, Bucket> wider;
    for (const auto& [index, bucket] : buckets_) wider[index / 2].Merge(bucket);
    buckets_ = std::move(wider);
  }
  const int64_t index = step >> shift_;
  const bool is_last = !buckets_.empty() && buckets_.rbegin()->first == index;
  Bucket& bucket = is_last ? buckets_.rbegin()->second : buckets_[index];
  bucket.last_step = std::max(bucket.last_step, step);
  return bucket;
}

void Curves::AddAttempt(const v1::AttemptEvent& attempt) {
  Bucket& bucket = At(step_ = attempt.step());
  const v1::Cause cause = attempt.cause();
  if (cause == v1::CAUSE_GRADIENT_OVERFLOW || cause == v1::CAUSE_FORWARD_OVERFLOW ||
      cause == v1::CAUSE_FORWARD_NAN || cause == v1::CAUSE_WIRE_OVERFLOW)
    ++bucket.marks[kOverflow];
  if (!attempt.has_recipe()) bucket.series[kScale].Add(attempt.loss_scale());
  const bool applied = attempt.verdict() == v1::VERDICT_APPLY;
  if (!applied && cause != v1::CAUSE_SPIKE) return;
  bucket.series[kLoss].Add(attempt.loss());
  bucket.series[kNorm].Add(attempt.grad_norm());
  if (!applied) return;
  bucket.series[kRate].Add(attempt.lr());
  bucket.series[kThroughput].Add(static_cast<double>(ProcessedTokens(attempt)) / attempt.seconds());
}

void Curves::Add(const v1::Event& event) {
  if (event.has_attempt()) return AddAttempt(event.attempt());
  if (event.has_validation())
    At(event.validation().step()).series[kValidation].Add(event.validation().loss());
  if (event.has_spike()) ++At(event.spike().step()).marks[kSpike];
  if (event.has_checkpoint()) ++At(event.checkpoint().step()).marks[kCheckpoint];
  if (event.has_generation()) step_ = event.generation().step();
  if (event.warning().kind() == v1::WARNING_KIND_LOST_WORKER) ++At(step_).marks[kLostWorker];
  if (!event.has_rollback()) return;
  ++At(step_ = event.rollback().step()).marks[kRollback];
  for (auto undone = buckets_.upper_bound(step_ >> shift_); undone != buckets_.end();) {
    Bucket& bucket = undone->second;
    bucket.series = {};
    bucket.marks[kCheckpoint] = 0;
    undone = bucket.marks == Bucket().marks ? buckets_.erase(undone) : std::next(undone);
  }
}

std::string Curves::AsJson(Range steps) const {
  const auto begin = buckets_.lower_bound(steps.begin >> shift_);
  const auto end = steps.size() > 0 ? buckets_.upper_bound((steps.end - 1) >> shift_) : begin;
  // By powers of two, so that a point keeps its steps while the job goes on.
  int more = 0;
  while (begin != end && (std::prev(end)->first >> more) - (begin->first >> more) >= kMaxPoints)
    ++more;
  std::map<int64_t, Bucket> merged;
  for (auto one = begin; one != end; ++one) merged[one->first >> more].Merge(one->second);
  std::vector<std::string> points;
  points.reserve(merged.size());
  for (const auto& [index, bucket] : merged) points.push_back(bucket.AsJson());
  return fmt::format(R"({{"width":{},"points":[{}]}})", std::ldexp(1, shift_ + more),
                     fmt::join(points, ","));
}

}  // namespace halfstep::coordinator
