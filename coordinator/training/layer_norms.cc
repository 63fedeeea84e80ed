#include "coordinator/training/layer_norms.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "common/spec/protocol.h"

namespace halfstep::coordinator {
namespace {

constexpr int kMaxLayersNamed = 3;

// The numbered block that a parameter is in, as "transformer.h.3"; or else its module.
std::string LayerOf(const std::string& parameter) {
  const std::vector<std::string> parts = absl::StrSplit(parameter, '.');
  const auto number = std::find_if(parts.begin(), parts.end() - 1, [](std::string_view part) {
    return std::ranges::all_of(part, absl::ascii_isdigit);
  });
  const auto end = number + 1 < parts.end() || parts.size() == 1 ? number + 1 : number;
  return Label(absl::StrJoin(parts.begin(), end, "."));
}

std::map<std::string, double> SquaresByLayer(Reports reports) {
  std::map<std::string, double> squares;
  for (const worker::v1::ParameterNorm& parameter : reports.front().trained().parameter_norms()) {
    if (std::isfinite(parameter.norm()))
      squares[LayerOf(parameter.name())] += std::pow(parameter.norm(), 2);
  }
  return squares;
}

}  // namespace

void LayerNorms::Remember(Reports reports) {
  if (!reports.front().trained().parameter_norms().empty()) squares_ = SquaresByLayer(reports);
}

void LayerNorms::Describe(Reports reports, v1::SpikeEvent& spike) const {
  std::multimap<double, v1::LayerJump, std::greater<>> by_rise;
  for (const auto& [name, square] : SquaresByLayer(reports)) {
    const auto usual = squares_.find(name);
    const double before = usual == squares_.end() ? 0 : usual->second;
    if (square <= 4 * before) continue;
    v1::LayerJump& jump = by_rise.emplace(square - before, v1::LayerJump())->second;
    jump.set_name(name);
    if (before > 0) jump.set_factor(std::sqrt(square / before));
  }
  for (const auto& [rise, jump] : by_rise) {
    if (spike.layers_size() < kMaxLayersNamed && rise >= by_rise.begin()->first / 20)
      *spike.add_layers() = jump;
  }

  // Of a pipeline, only the last stage has scores. Its samples are those of the others.
  std::multimap<double, const worker::v1::Trained*, std::greater<>> by_norm;
  for (const worker::v1::Report& report : reports) {
    const worker::v1::Trained& trained = report.trained();
    if (trained.scores().weight() > 0)
      by_norm.emplace(std::isnan(trained.own_norm()) ? 0 : trained.own_norm(), &trained);
  }
  for (const auto& [norm, trained] : by_norm) {
    for (const v1::SampleLocation& location : trained->locations()) {
      if (spike.batch().involved_size() == kMaxSamplesInvolved) return;
      v1::SampleLocation& copy = *spike.mutable_batch()->add_involved() = location;
      copy.set_file(Label(location.file()));
    }
  }
}

}  // namespace halfstep::coordinator
