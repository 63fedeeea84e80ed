#include "worker/engine/parameters/gradient_reducer.h"

namespace halfstep {

void GradientReducer::BeginMicroBatch(bool last) {
  if (micro_batches_++ == 0 || wire_.exact()) store_.BeginGradients();
  last_ = last;
  next_run_ = last || wire_.exact() ? 0 : layout_.runs.size();
  done_ = 0;
}

void GradientReducer::Complete(int64_t segment) {
  while (next_run_ < layout_.runs.size() && layout_.runs[next_run_].segment >= segment) {
    const ParameterLayout::Run& run = layout_.runs[next_run_++];
    for (const auto& [parameter, range, primary] :
         std::span(layout_.placements).subspan(run.placements.begin, run.placements.size())) {
      // With its spare rows, which may hold a NaN from an earlier attempt's sum.
      if (!parameter->BeginGradientWrite())
        device_.Zero(parameter->gradient.Rows({0, parameter->padded_rows()}));
    }
    const Range ready{done_, run.range.end};
    const bool may_grow = next_run_ < layout_.runs.size() && layout_.runs[next_run_].stages.empty();
    if (may_grow && BucketOf(ready).bytes() < bucket_bytes_) continue;
    if (own_ != nullptr) own_->Take(ready);
    if (wire_.buffer) PutOnWire(store_.gradients().Columns(ready), BucketOf(ready));
    if (last_ && run.stages.empty()) SumOverDataParallel(ready);
    done_ = ready.end;
  }
}

void GradientReducer::SumOverDataParallel(Range range) {
  const int shards = store_.parallel().shards;
  if (shards == 1) return groups_.data_parallel().AllReduce(BucketOf(range));
  for (int shard = 0; shard < shards; ++shard) {
    if (const Range part = Overlap(range, layout_.ShardRange(shard)); part.size() > 0)
      groups_.data_parallel().Reduce(BucketOf(part), groups_.FirstHolderOf(shard));
  }
}

// The runs that stages share come last, and all their workers sum those alike.
void GradientReducer::PassSumToCopies() {
  const auto shared = std::ranges::find_if(
      layout_.runs, [](const ParameterLayout::Run& run) { return !run.stages.empty(); });
  const Range sum =
      Overlap(layout_.own, {0, shared == layout_.runs.end() ? done_ : shared->range.begin});
  if (store_.parallel().shards == 1 || sum.size() == 0) return;
  groups_.copies().Broadcast(BucketOf(sum), 0);
  groups_.copies().Join();
}

void GradientReducer::PutOnWire(const Tensor& gradient, const Tensor& bucket) {
  const auto factor = static_cast<float>(wire_.factor);
  if (wire_.exact()) {
    device_.Run(kernels::FixedPointAdd{.x = gradient,
                                       .scale = factor,
                                       .limit = wire_.limit,
                                       .sums = bucket,
                                       .accumulate = micro_batches_ > 1,
                                       .monitor = wire_.monitor});
  } else {
    device_.Run(
        kernels::Axpby{.alpha = factor, .x = gradient, .out = bucket, .monitor = wire_.monitor});
  }
}

void GradientReducer::Finish() {
  if (!last_) BeginMicroBatch(/*last=*/true);
  Complete(0);
  groups_.data_parallel().Join();
  PassSumToCopies();
  // Only now, since the stages that these wait for may still have been waiting for this one's
  // gradients. One sum over all their workers gives every copy the same bits.
  for (const ParameterLayout::Run& run : layout_.runs) {
    if (run.stages.empty()) continue;
    groups_.sharing(run.stages).AllReduce(BucketOf(run.range));
    groups_.sharing(run.stages).Join();
  }
  const Range summed = Overlap(layout_.own, {0, done_});
  if (!wire_.buffer || summed.size() == 0) return;
  const auto factor = static_cast<float>(1 / wire_.factor);
  const Tensor gradient = store_.gradients().Columns(summed);
  if (wire_.exact()) {
    device_.Run(
        kernels::FixedPointRead{.sums = BucketOf(summed), .scale = factor, .out = gradient});
  } else {
    device_.Run(kernels::Axpby{.alpha = factor, .x = BucketOf(summed), .out = gradient});
  }
}

}  // namespace halfstep
