#include "worker/engine/parameters/stages.h"

#include <algorithm>

namespace halfstep {

StatusOr<std::vector<Range>> CutStages(const Model& model, int stages) {
  const std::vector<Segment>& segments = model.segments();
  const int64_t count = std::ssize(segments);
  if (stages > count)
    return Invalid(
        "workers.pipeline_stages is {}, but the model has only {} segments: its embeddings, its "
        "blocks and its head; lower it",
        stages, count);
  // From the back, since it is the early stages that hold many micro-batches at once. What does
  // not fit is left to the first.
  const auto cut = [&](int64_t max_work) {
    std::vector<Range> runs(stages);
    int64_t end = count;
    for (int stage = stages; stage-- > 0; end = runs[stage].begin) {
      int64_t begin = end - 1;
      for (int64_t work = segments[begin].work;
           begin > stage && (work += segments[begin - 1].work) <= max_work;)
        --begin;
      runs[stage] = {begin, end};
    }
    return runs;
  };
  int64_t low = std::ranges::max(segments, {}, &Segment::work).work;
  for (int64_t high = low * count; low < high;) {
    const int64_t middle = low + (high - low) / 2;
    cut(middle).front().begin == 0 ? high = middle : low = middle + 1;
  }
  return cut(low);
}

std::vector<Move> Schedule(int stages, int stage, int64_t micro_batches, bool training) {
  using enum Move::Kind;
  std::vector<Move> moves;
  const auto exchange = [&](Move::Kind kind, int64_t own, int64_t received) {
    const bool has_neighbour = kind == kExchangeWithPrevious ? stage > 0 : stage + 1 < stages;
    if (received >= micro_batches) received = Move::kNone;
    if (has_neighbour && (own != Move::kNone || received != Move::kNone))
      moves.push_back({kind, own, received});
  };
  const int64_t ahead =
      training ? std::min<int64_t>(stages - stage - 1, micro_batches) : micro_batches;
  for (int64_t next = 0; next < ahead; ++next) {
    exchange(kExchangeWithPrevious, Move::kNone, next);
    moves.push_back({kForward, next});
    exchange(kExchangeWithNext, next, Move::kNone);
  }
  exchange(kExchangeWithPrevious, Move::kNone, ahead);
  for (int64_t oldest = 0; training && oldest < micro_batches; ++oldest) {
    const int64_t next = oldest + ahead;
    if (next < micro_batches) moves.push_back({kForward, next});
    exchange(kExchangeWithNext, next < micro_batches ? next : Move::kNone, oldest);
    moves.push_back({kBackward, oldest});
    exchange(kExchangeWithPrevious, oldest, next + 1);
  }
  return moves;
}

}  // namespace halfstep
