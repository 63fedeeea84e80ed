#include "coordinator/training/scores.h"

#include <algorithm>
#include <cmath>

#include "common/spec/protocol.h"

namespace halfstep::coordinator {
namespace {

constexpr size_t kMaxMetricNameBytes = 128;

// Such a loss may be of any kind, and its metrics on any scale.
bool HasOwnLoss(const v1::JobSpec& spec, const Totals& totals) {
  return spec.has_script() || totals.has_own_loss;
}

template <typename Event>
void ShowCommonKeys(const v1::JobSpec& spec, const Totals& totals, Event& event) {
  event.set_tokens(std::llround(totals.weight));
  event.set_loss(totals.loss);
  event.set_accuracy(
      totals.Find("accuracy").value_or(HasOwnLoss(spec, totals) ? NAN : 0 / totals.weight));
  if (!HasOwnLoss(spec, totals)) return;
  for (const auto& [name, value] : totals.metrics) {
    if (!name.starts_with('_') && event.metrics_size() < kMaxNamedSums)
      (*event.mutable_metrics())[Abridge(Printable(name), kMaxMetricNameBytes)] = value;
  }
}

}  // namespace

std::optional<double> Totals::Find(const std::string& name) const {
  if (name == "loss") return loss;
  const auto metric = metrics.find(name);
  return metric == metrics.end() ? std::nullopt : std::optional(metric->second);
}

Totals TotalScores(Reports reports) {
  Totals totals;
  std::map<std::string, double> weighted;
  for (const worker::v1::Report& report : reports) {
    const worker::v1::Scores& own =
        report.has_trained() ? report.trained().scores() : report.evaluated();
    totals.loss += own.loss_sum();
    totals.weight += own.weight();
    totals.processed_tokens += std::clamp<int64_t>(own.processed_tokens(), 0, int64_t{1} << 48);
    totals.has_own_loss |= own.has_own_loss();
    for (const worker::v1::NamedSum& sum : own.sums())
      (sum.weighted() ? weighted : totals.metrics)[sum.name()] += sum.value();
  }
  totals.loss /= totals.weight;
  for (const auto& [name, sum] : weighted) totals.metrics[name] = sum / totals.weight;
  return totals;
}

void ShowScores(const v1::JobSpec& spec, const Totals& totals, v1::AttemptEvent& event) {
  ShowCommonKeys(spec, totals, event);
  if (totals.processed_tokens > 0) event.set_processed_tokens(totals.processed_tokens);
}

void ShowScores(const v1::JobSpec& spec, const Totals& totals, v1::ValidationEvent& event) {
  ShowCommonKeys(spec, totals, event);
  event.set_perplexity(HasOwnLoss(spec, totals) ? NAN : std::exp(totals.loss));
  if (HasOwnLoss(spec, totals)) return;
  // Any other metric goes to the optional key of its name, if the history has one.
  for (const auto& [name, value] : totals.metrics) {
    const auto* key = v1::ValidationEvent::descriptor()->FindFieldByName(name);
    if (key != nullptr && key->type() == google::protobuf::FieldDescriptor::TYPE_DOUBLE &&
        key->has_presence())
      v1::ValidationEvent::GetReflection()->SetDouble(&event, key, value);
  }
}

}  // namespace halfstep::coordinator
