#include "worker/engine/parameters/parameter_layout.h"

#include <map>
#include <ranges>

#include "worker/engine/parameters/parameter_groups.h"
#include "worker/engine/parameters/stages.h"

namespace halfstep {
namespace {

// The gradient norm is summed over these, so a change of size would change its bits.
constexpr int64_t kChunkElements = 32768;

// A parameter in the layout of the whole model.
struct GlobalPlacement {
  StageSet stages;
  int64_t begin = 0;
  int64_t first_row = 0;
  ParameterGroups::Settings settings;
};
using GlobalPlacements = std::map<const Parameter*, GlobalPlacement>;

StatusOr<GlobalPlacements> PlaceGlobally(const Model& model, const v1::OptimizerSpec& optimizer,
                                         const std::vector<Range>& stages,
                                         std::vector<const Parameter*>& row_owners) {
  GlobalPlacements global;
  for (int stage = 0; stage < std::ssize(stages); ++stage) {
    for (const Segment& segment :
         std::span(model.segments()).subspan(stages[stage].begin, stages[stage].size())) {
      std::vector<Parameter*> used = segment.parameters;
      used.insert(used.end(), segment.reused.begin(), segment.reused.end());
      for (const Parameter* parameter : used) {
        StageSet& users = global[parameter].stages;
        if (users.empty() || users.back() != stage) users.push_back(stage);
      }
    }
  }
  ParameterGroups groups(optimizer);
  int64_t size = 0;
  const std::vector<Parameter*> parameters = model.parameters();
  for (const Parameter* parameter : std::views::reverse(parameters)) {
    if (parameter->frozen) continue;
    GlobalPlacement& where = global[parameter];
    where.begin = std::exchange(size, size + parameter->footprint());
    where.first_row = std::ssize(row_owners);
    where.settings = groups.Assign(*parameter);
    row_owners.insert(row_owners.end(), CeilDiv(parameter->elements(), kChunkElements), parameter);
  }
  HS_RETURN_IF_ERROR(groups.CheckAllMatched());
  return global;
}

void Place(const Model& model, const GlobalPlacements& global, int stage, ParameterLayout& layout) {
  const auto add_run = [&](int64_t segment, const std::vector<Parameter*>& parameters,
                           const StageSet& stages) {
    ParameterLayout::Run run{segment,
                             {layout.size},
                             {std::ssize(layout.placements)},
                             stages.size() > 1 ? stages : StageSet()};
    for (Parameter* parameter : std::views::reverse(parameters)) {
      if (global.at(parameter).stages != stages) continue;
      const bool primary = stages.front() == stage;
      (parameter->frozen ? layout.frozen : layout.placements)
          .push_back({parameter, {layout.size, layout.size + parameter->elements()}, primary});
      if (!parameter->frozen) layout.size += parameter->footprint();
    }
    run.range.end = layout.size;
    run.placements.end = std::ssize(layout.placements);
    if (run.range.size() > 0) layout.runs.push_back(std::move(run));
  };
  for (int64_t segment = layout.segments.end; segment-- > layout.segments.begin;)
    add_run(segment, model.segments()[segment].parameters, {stage});
  std::set<StageSet> sharing;
  for (const auto& [parameter, where] : global) {
    if (where.stages.size() > 1 && std::ranges::binary_search(where.stages, stage))
      sharing.insert(where.stages);
  }
  for (const StageSet& stages : sharing) add_run(layout.segments.begin, model.parameters(), stages);
  // So that a stage in which all is frozen has buffers too.
  layout.size = std::max(layout.size, kernels::kChunkShift);
}

void CutShards(int shards, ParameterLayout& layout) {
  layout.shard_starts = {0};
  for (const ParameterLayout::Placement& placement : layout.placements) {
    for (int64_t begin = placement.range.begin; begin < placement.range.end;
         begin += kChunkElements) {
      while (std::ssize(layout.shard_starts) < shards &&
             begin >= Share(layout.size, shards, std::ssize(layout.shard_starts)).begin)
        layout.shard_starts.push_back(begin);
    }
  }
  layout.shard_starts.resize(shards + 1, layout.size);
}

void CutChunks(const GlobalPlacements& global, ParameterLayout& layout) {
  for (const auto& [parameter, range, primary] : layout.placements) {
    const GlobalPlacement& where = global.at(parameter);
    const auto shift =
        static_cast<int32_t>((where.begin - range.begin + layout.own.begin) / kernels::kChunkShift);
    const Range own = Overlap(range, layout.own);
    for (int64_t begin = own.begin; begin < own.end; begin += kChunkElements) {
      const int64_t index = std::ssize(layout.chunks);
      layout.chunks.push_back({begin - layout.own.begin,
                               static_cast<int32_t>(std::min(kChunkElements, own.end - begin)),
                               where.settings.weight_decay, where.settings.rate_factor, shift});
      if (!primary) continue;
      const int64_t row = where.first_row + (begin - range.begin) / kChunkElements;
      const auto goes_on = [&](const ParameterLayout::Span& span) {
        return span.chunks.end == index && span.first_row + span.chunks.size() == row;
      };
      if (layout.spans.empty() || !goes_on(layout.spans.back()))
        layout.spans.push_back({{index, index}, row});
      ++layout.spans.back().chunks.end;
    }
  }
}

}  // namespace

StatusOr<ParameterLayout> ParameterLayout::Make(const Model& model,
                                                const v1::OptimizerSpec& optimizer,
                                                const ParallelRank& parallel) {
  HS_ASSIGN_OR_RETURN(const std::vector<Range> stages, CutStages(model, parallel.stages));
  ParameterLayout layout{.segments = stages[parallel.stage]};
  HS_ASSIGN_OR_RETURN(const GlobalPlacements global,
                      PlaceGlobally(model, optimizer, stages, layout.row_owners));
  Place(model, global, parallel.stage, layout);
  CutShards(parallel.shards, layout);
  layout.own = layout.ShardRange(parallel.shard);
  CutChunks(global, layout);
  return layout;
}

std::set<StageSet> ParameterLayout::sharing() const {
  std::set<StageSet> sets;
  for (const Run& run : runs) {
    if (!run.stages.empty()) sets.insert(run.stages);
  }
  return sets;
}

}  // namespace halfstep
