#include "tests/kernels/cases.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <set>

#include "tests/kernels/checks.h"

namespace halfstep::testing {
namespace {

// Shapes sit on, just under and just over the back ends' vector widths, tiles and blocks.
void AddShapedCases(std::vector<KernelCase>& cases) {
  for (const std::array<int64_t, 3> size : std::vector<std::array<int64_t, 3>>{{1, 1, 1},
                                                                               {7, 5, 3},
                                                                               {6, 64, 16},
                                                                               {49, 65, 17},
                                                                               {13, 19, 1031},
                                                                               {64, 70, 1040},
                                                                               {1100, 9, 520},
                                                                               {3, 700, 33},
                                                                               {112, 128, 32},
                                                                               {20, 80, 530},
                                                                               {150, 200, 90}}) {
    cases.push_back({"Matmul", fmt::format("{}", fmt::join(size, "x")),
                     [=](Rig& rig) { CheckMatmul(rig, size[0], size[1], size[2]); }});
  }
  const std::vector<std::pair<std::string, void (*)(Rig&, int64_t, int64_t)>> row_wise = {
      {"ColumnSum", &CheckColumnSum},
      {"Embedding", &CheckEmbedding},
      {"Norm", [](Rig& rig, int64_t r, int64_t c) { CheckNorm(rig, r, c, true); }},
      {"RmsNorm", [](Rig& rig, int64_t r, int64_t c) { CheckNorm(rig, r, c, false); }},
      {"GatedActivation", &CheckGatedActivation},
      {"Activation", &CheckActivations},
      {"DropoutAdd", &CheckDropoutAdd},
      {"CrossEntropy", [](Rig& rig, int64_t r, int64_t c) { CheckCrossEntropy(rig, r, c, 0); }},
      {"LabelSmoothing",
       [](Rig& rig, int64_t r, int64_t c) { CheckCrossEntropy(rig, r, c, 0.1F); }},
      {"Axpby", &CheckAxpby}};
  for (const auto& entry : row_wise) {
    for (const std::array<int64_t, 2> size : std::vector<std::array<int64_t, 2>>{
             {1, 3}, {5, 16}, {9, 37}, {4, 768}, {3, 2311}, {531, 67}}) {
      cases.push_back({entry.first, fmt::format("{}x{}", size[0], size[1]),
                       [=](Rig& rig) { entry.second(rig, size[0], size[1]); }});
    }
  }
}

// Lengths sit around the side of a tile of scores, and head sizes around the widths of vectors.
void AddAttentionCases(std::vector<KernelCase>& cases) {
  for (const AttentionShape& shape : std::vector<AttentionShape>{
           {.query_lengths = {2}, .heads = 1, .head_size = 1, .causal = true},
           {.query_lengths = {5, 1, 19},
            .heads = 3,
            .head_size = 7,
            .causal = true,
            .dropout = 0.25},
           {.query_lengths = {70}, .heads = 1, .head_size = 80},
           {.query_lengths = {64, 3}, .heads = 2, .head_size = 32, .causal = true},
           {.query_lengths = {131}, .heads = 1, .head_size = 32, .causal = true, .dropout = 0.1F},
           {.query_lengths = {65, 17}, .heads = 1, .head_size = 64, .dropout = 0.5},
           {.query_lengths = {77}, .heads = 2, .head_size = 64, .causal = true},
           {.query_lengths = {9, 66}, .heads = 1, .head_size = 64, .key_lengths = {70, 6}},
           {.query_lengths = {67, 2},
            .heads = 1,
            .head_size = 128,
            .causal = true,
            .dropout = 0.1F},
           {.query_lengths = {20}, .heads = 2, .head_size = 128, .key_lengths = {35}},
           {.query_lengths = {70, 67},
            .heads = 2,
            .head_size = 32,
            .causal = true,
            .key_lengths = {150, 5}},
           {.query_lengths = {33, 4}, .heads = 3, .head_size = 8, .causal = true},
           {.query_lengths = {18}, .heads = 2, .head_size = 44, .causal = true},
           {.query_lengths = {66}, .heads = 1, .head_size = 96, .causal = true, .dropout = 0.1F},
           {.query_lengths = {7}, .heads = 2, .head_size = 136, .key_lengths = {34}},
           {.query_lengths = {66}, .heads = 1, .head_size = 256, .causal = true, .dropout = 0.1F},
           {.query_lengths = {18, 13}, .heads = 2, .head_size = 260, .causal = true},
           {.query_lengths = {70, 9},
            .heads = 6,
            .head_size = 32,
            .causal = true,
            .dropout = 0.1F,
            .group_size = 3},
           // On either side of the longest sequence that a CPU does without tiles.
           {.query_lengths = {128, 129},
            .heads = 2,
            .head_size = 32,
            .causal = true,
            .group_size = 2},
           {.query_lengths = {9, 130}, .heads = 1, .head_size = 64, .key_lengths = {135, 6}},
           {.query_lengths = {12, 41, 8, 9},
            .heads = 2,
            .head_size = 32,
            .causal = true,
            .key_lengths = {43, 20, 1, 16}},
           {.query_lengths = {1, 5},
            .heads = 2,
            .head_size = 12,
            .key_lengths = {67, 3},
            .group_size = 2},
           {.query_lengths = {11},
            .heads = 2,
            .head_size = 260,
            .causal = true,
            .dropout = 0.1F,
            .group_size = 2}}) {
    cases.push_back({"Attention",
                     fmt::format("[{}] x {} x {}", fmt::join(shape.query_lengths, " "), shape.heads,
                                 shape.head_size),
                     [=](Rig& rig) { CheckAttention(rig, shape); }});
  }
}

std::vector<KernelCase> MakeCases() {
  std::vector<KernelCase> cases;
  AddShapedCases(cases);
  AddAttentionCases(cases);
  for (const RotaryShape& shape : std::vector<RotaryShape>{{1, 2, 1, 2},
                                                           {3, 7, 0, 7},
                                                           {2, 64, 32, 64, true},
                                                           {3, 12, 5, 12, true},
                                                           {3, 64, 8, 192},
                                                           {2, 41, 19, 43}}) {
    cases.push_back({"Rotary",
                     fmt::format("{} x {}, {} pairs", shape.heads, shape.head_size, shape.pairs),
                     [=](Rig& rig) { CheckRotary(rig, shape); }});
  }
  cases.push_back({"Norm", "wider than a block", [](Rig& rig) { CheckNorm(rig, 3, 4200, true); }});
  cases.push_back(
      {"Embedding", "for several threads", [](Rig& rig) { CheckEmbedding(rig, 520, 768); }});
  cases.push_back({"FixedPoint", "", &CheckFixedPoint});
  cases.push_back({"Digest", "", &CheckDigest});
  cases.push_back({"GradientStatistics", "", &CheckGradientStatistics});
  cases.push_back({"OptimizerUpdate", "", &CheckOptimizers});
  cases.push_back({"RangeLimits", "", &CheckRangeLimits});
  for (const int32_t length : {70, 130}) {
    cases.push_back({"RangeLimits", fmt::format("scores of {} keys", length),
                     [=](Rig& rig) { CheckHugeScores(rig, length); }});
  }
  cases.push_back({"RangeLimits", "gauges", &CheckMonitors});
  cases.push_back({"RangeLimits", "weights", &CheckWeightsStayFinite});
  cases.push_back({"StochasticRounding", "", &CheckStochasticRounding});
  return cases;
}

}  // namespace

const std::vector<KernelCase>& KernelCases() {
  static const std::vector<KernelCase> cases = MakeCases();
  return cases;
}

std::vector<std::string> KernelNames() {
  std::set<std::string> names;
  for (const KernelCase& entry : KernelCases()) names.insert(entry.kernel);
  return {names.begin(), names.end()};
}

std::vector<std::byte> RunKernelCases(Device& device, const std::string& kernel) {
  std::vector<std::byte> bytes;
  for (const KernelCase& entry : KernelCases()) {
    if (entry.kernel != kernel) continue;
    for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
      for (const Rig::Layout layout : {Rig::Layout::kDense, Rig::Layout::kPadded}) {
        SCOPED_TRACE(fmt::format("{} {} {} {}", kernel, entry.shape, NameOf(dtype),
                                 layout == Rig::Layout::kDense ? "dense" : "padded"));
        Rig rig(device, dtype, layout);
        entry.check(rig);
        std::ranges::copy(rig.Finish(), std::back_inserter(bytes));
      }
    }
  }
  return bytes;
}

}  // namespace halfstep::testing
