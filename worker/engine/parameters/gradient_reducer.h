#pragma once

#include "worker/engine/parameters/parameter_store.h"

namespace halfstep {

// Sums one attempt's gradient over a rank's micro-batches and then over the ranks, in buckets that
// start while the last backward pass is still running. Where buckets end depends on the model
// alone, so all ranks of a stage issue the same calls. A shard is summed only to its owner.
//
// Float sums let each backward pass add to the gradient. For an exact sum each writes a fresh one,
// which is added to integers.
class GradientReducer {
 public:
  // For a sum in another type than the gradient's own.
  struct Wire {
    Tensor buffer;      // In the gradient's layout; optional. I64 for an exact sum.
    double factor = 1;  // Multiplies the gradient on its way in, and divides it on its way out.
    float limit = 0;    // For each term of an exact sum, so that it cannot wrap.
    kernels::Gauge gauge;

    bool exact() const { return buffer.dtype == DType::kI64; }
    // Integers have no infinity, so only the rank that left a term out of an exact sum knows.
    bool LeftOut(double peak) const { return exact() && !(peak <= limit); }
  };

  GradientReducer(Device& device, ParameterStore& store, const ProcessGroups& team,
                  int64_t bucket_bytes, const Wire& wire)
      : device_(device),
        store_(store),
        layout_(store.layout()),
        team_(team),
        bucket_bytes_(bucket_bytes),
        wire_(wire) {}

  void BeginMicroBatch(bool last);
  // Says that the micro-batch will write no more to the gradients of `segment` and of those after
  // it.
  void Complete(int64_t segment);
  // Completes the rest, which for a rank without a micro-batch is everything, and joins. The
  // store's gradient is then the sum, within its shard.
  void Finish();

 private:
  Tensor BucketOf(Range range) const {
    return (wire_.buffer ? wire_.buffer : store_.gradients()).Columns(range);
  }
  void PutOnWire(const Tensor& gradient, const Tensor& bucket);
  void SumOverLanes(Range range);

  Device& device_;
  ParameterStore& store_;
  const ParameterLayout& layout_;
  const ProcessGroups& team_;
  const int64_t bucket_bytes_;
  const Wire wire_;
  int64_t micro_batches_ = 0;
  bool last_ = false;
  size_t next_run_ = 0;
  int64_t done_ = 0;  // Elements of this micro-batch's gradient.
};

}  // namespace halfstep
