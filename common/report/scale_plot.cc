#include "common/report/scale_plot.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "common/text.h"

namespace halfstep {
namespace {

constexpr size_t kMaxColumns = 64;
constexpr int kMaxRows = 6;

}  // namespace

void ScalePlot::Column::Merge(const Column& other) {
  *this = {std::min(low, other.low), std::max(high, other.high), faulty || other.faulty};
}

void ScalePlot::Add(double scale, bool applied) {
  if (attempts_++ % attempts_per_column_ == 0) {
    if (columns_.size() == kMaxColumns) {
      for (size_t i = 0; i < kMaxColumns / 2; ++i) {
        columns_[i] = columns_[2 * i];
        columns_[i].Merge(columns_[2 * i + 1]);
      }
      columns_.resize(kMaxColumns / 2);
      attempts_per_column_ *= 2;
    }
    columns_.emplace_back();
  }
  Column one{.faulty = !applied};
  if (scale > 0 && std::isfinite(scale)) one.low = one.high = std::round(std::log2(scale));
  columns_.back().Merge(one);
}

std::string ScalePlot::Draw() const {
  Column all;
  for (const Column& column : columns_) all.Merge(column);
  if (all.low > all.high) return "";
  const double band = std::ceil((all.high - all.low + 1) / kMaxRows);
  std::string text;
  for (int row = 0; all.high - row * band >= all.low; ++row) {
    const double top = all.high - row * band;
    std::string line = fmt::format("{:>8} |", fmt::format("2^{:.0f}", top + 0.0));
    for (const Column& column : columns_)
      line += column.low <= top && column.high > top - band ? '*' : ' ';
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  text += fmt::format("{:>8} +", "");
  for (const Column& column : columns_) text += column.faulty ? 'x' : '-';
  return text + fmt::format("\n{:>8}  the loss scale over {}{}\n", "", Count(attempts_, "attempt"),
                            all.faulty ? "; x: not applied" : "");
}

}  // namespace halfstep
