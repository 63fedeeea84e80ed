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

}  // namespace halfstep
