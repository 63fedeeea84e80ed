#include "common/spec/fault_text.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace halfstep {
namespace {

std::string WhatHappened(const v1::AttemptEvent& attempt) {
  // An earlier release's history names no tensor for a bad loss.
  const std::string tensor = attempt.has_tensor() ? attempt.tensor() : "loss";
  const std::string size =
      attempt.has_magnitude() ? fmt::format(" ({:.3g})", attempt.magnitude()) : "";
  switch (attempt.cause()) {
    case v1::CAUSE_GRADIENT_OVERFLOW:
      return attempt.has_magnitude() ? fmt::format("the gradient of {} overflowed{}", tensor, size)
                                     : fmt::format("the gradient of {} is not finite", tensor);
    case v1::CAUSE_FORWARD_NAN:
      return tensor == "loss" ? "the loss is not finite"
                              : fmt::format("the output of {} is NaN in the forward pass", tensor);
    case v1::CAUSE_FORWARD_OVERFLOW:
      return fmt::format("the output of {} overflowed in the forward pass", tensor);
    case v1::CAUSE_NON_FINITE_WEIGHT:
      return fmt::format("the weight {} is not finite", tensor);
    case v1::CAUSE_WEIGHT_TOO_LARGE:
      return fmt::format("the weight {} is finite{} but too large for 16 bits", tensor, size);
    case v1::CAUSE_GRADIENT_UNDERFLOW:
      return fmt::format("even the largest gradient, of {}, is too small for FP16{}", tensor, size);
    case v1::CAUSE_WIRE_OVERFLOW:
      return fmt::format("the sum of {}'s gradient over the workers overflowed", tensor);
    case v1::CAUSE_WIRE_UNDERFLOW:
      return fmt::format("even the largest gradient, of {}, is too small for an FP16 sum{}", tensor,
                         size);
    case v1::CAUSE_OUT_OF_MEMORY:
      return fmt::format("memory ran out ({})", attempt.detail());
    case v1::CAUSE_REDUCE_MISMATCH:
      return fmt::format("the overlapped sum of {}'s gradient is {}", tensor, attempt.detail());
    case v1::CAUSE_SPIKE:
      return fmt::format("the loss was {:.4g} and the gradient norm {:.3g}", attempt.loss(),
                         attempt.grad_norm());
    case v1::CAUSE_WRONG_ARITHMETIC:
      return "a repeat of the same work gave another result";
    default:
      return fmt::format("{} had a fault that this release does not know", tensor);
  }
}

}  // namespace

std::string ScaleText(double scale) {
  int exponent = 0;
  const bool power_of_two = std::frexp(scale, &exponent) == 0.5;
  return power_of_two && (scale > 0x1p19 || scale < 1) ? fmt::format("2^{}", exponent - 1)
                                                       : fmt::format("{:g}", scale);
}

std::string FaultText(const v1::AttemptEvent& attempt) {
  return WhatHappened(attempt) +
         (attempt.has_rank() ? fmt::format(" on rank {}", attempt.rank()) : "") +
         (attempt.has_worker() ? fmt::format(" ({})", attempt.worker()) : "");
}

std::string SamplesText(const v1::Samples& samples, int max_places) {
  std::string text = fmt::format("samples {} to {} of the stream", samples.first(),
                                 samples.first() + samples.count() - 1);
  const auto& involved = samples.involved();
  for (int i = 0; i < std::min(max_places, involved.size()); ++i) {
    text += i == 0 ? ", among them " : ", ";
    if (involved[i].has_index()) {
      text += fmt::format("{}[{}]", involved[i].file(), involved[i].index());
      continue;
    }
    if (i == 0 || involved[i].file() != involved[i - 1].file())
      text += involved[i].file() + (involved[i].has_line() ? " at line " : " at byte ");
    text += std::to_string(involved[i].has_line() ? involved[i].line() : involved[i].offset());
  }
  if (max_places > 0 && involved.size() > max_places)
    text += fmt::format(" and {} more that `history --json` lists", involved.size() - max_places);
  return text;
}

std::string DivergenceText(const v1::DivergenceEvent& divergence) {
  std::string names;
  for (const v1::OddReplica& replica : divergence.replicas())
    names +=
        fmt::format("{}{} (rank {})", names.empty() ? "" : ", ", replica.worker(), replica.rank());
  if (!divergence.has_digest() && !divergence.self_checked())
    return fmt::format("the replicas of {} differ, with no majority", names);
  return divergence.replicas_size() == 1 ? fmt::format("the replica of {} is corrupt", names)
                                         : fmt::format("the replicas of {} are corrupt", names);
}

std::string SpikeText(const v1::SpikeEvent& spike) {
  std::string text =
      fmt::format("loss {:.4g} (usually {:.4g}), gradient norm {:.3g} (usually {:.3g})",
                  spike.loss(), spike.usual_loss(), spike.grad_norm(), spike.usual_grad_norm());
  for (const v1::LayerJump& layer : spike.layers()) {
    text += (&layer == &spike.layers(0) ? ", most of it in " : ", ") + layer.name();
    if (layer.has_factor()) text += fmt::format(" ({:.3g} times)", layer.factor());
  }
  return text;
}

std::string SpikeOutcomeText(const v1::SpikeOutcomeEvent& outcome) {
  if (outcome.recovered())
    return fmt::format("the loss has recovered from the spike at step {}", outcome.first_step());
  return fmt::format(
      "the run is diverging: the loss is {:.4g}, and was {:.4g} before the spike at step {}",
      outcome.loss(), outcome.usual_loss(), outcome.first_step());
}

std::string ShardsText(int shards, int copies) {
  return fmt::format("{} in {} {}", Count(shards, "shard"), copies,
                     copies == 1 ? "copy" : "copies");
}

std::string FrozenWorkerText(const v1::FrozenWorkerEvent& event) {
  return fmt::format("{} was frozen or cut off for {:g} seconds", event.worker(), event.seconds());
}

std::string LostShardText(const v1::LostShardEvent& event) {
  if (event.copies_left() == 0)
    return fmt::format("the last copy of shard {} went with {}", event.shard(), event.worker());
  return fmt::format("a copy of shard {} went with {}; it lives on in {}", event.shard(),
                     event.worker(), Count(event.copies_left(), "other worker"));
}

std::string MiscalculationText(const v1::MiscalculationEvent& event) {
  const std::string names = fmt::format("{}", fmt::join(event.workers(), ", "));
  const std::string size = event.factor() < 2 ? fmt::format("{:.2g}%", 100 * (event.factor() - 1))
                                              : fmt::format("a factor of {:.3g}", event.factor());
  if (event.action() == "unsettled")
    return fmt::format(
        "the same work gave results that differ by {}, and it is not known which is right; the "
        "suspects are {}",
        size, names);
  return fmt::format("a result of {} was off by {}; the step is done again{}", names, size,
                     event.action() == "cordoned" ? ", and that worker is cordoned"
                     : event.action() == "left_out"
                         ? " without that worker, which a drill does not cordon"
                         : "");
}

std::string StragglerText(const v1::StragglerEvent& event) {
  if (event.action() == "recovered") return fmt::format("{} keeps up again", event.worker());
  if (event.action() == "replaced")
    return fmt::format("a free worker takes the place of {}, which is slow", event.worker());
  return fmt::format(
      "{} takes {:.1f} times as long as its peers for the same work, which costs {:.0f}% of each "
      "step{}",
      event.worker(), event.slowdown(), 100 * event.cost(),
      event.action() == "relieved" ? "; it now gets fewer micro-batches" : "");
}

}  // namespace halfstep
