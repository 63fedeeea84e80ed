#pragma once

#include "worker/engine/parameters/own_gradient.h"
#include "worker/engine/parameters/parameter_store.h"

namespace halfstep {

// Sums one attempt's gradient over a rank's micro-batches and then over the ranks, in buckets that
// start while the last backward pass is still running. Where buckets end depends on the model
// alone, so all ranks of a stage issue the same calls. A shard is summed only to its first holder,
// which passes the sum to the copies.
//
// Float sums let each backward pass add to the gradient. For an exact sum each writes a fresh one,
// which is added to integers.
class GradientReducer {
 public:
  // The buffer and the scaling for a sum in another type than the gradient's own.
  struct Wire {
    Tensor buffer;      // In the gradient's layout; optional. I64 for an exact sum.
    double factor = 1;  // Multiplies the gradient on its way in, and divides it on its way out.
    float limit = 0;    // For each term of an exact sum, so that it cannot wrap.
    kernels::TensorMonitor monitor;

    bool exact() const { return buffer.dtype == DType::kI64; }
    // Returns whether an exact sum dropped a term, given the `peak` that `monitor` saw. Integers
    // have no infinity, so only the rank that dropped the term knows.
    bool LeftOut(double peak) const { return exact() && !(peak <= limit); }
  };

  // `store` and `groups` must outlive the reducer. A bucket is summed once it holds `bucket_bytes`,
  // and is first shown to `own`, unless that is null.
  GradientReducer(Device& device, ParameterStore& store, const ProcessGroups& groups,
                  int64_t bucket_bytes, const Wire& wire, OwnGradient* own = nullptr)
      : device_(device),
        store_(store),
        layout_(store.layout()),
        groups_(groups),
        bucket_bytes_(bucket_bytes),
        wire_(wire),
        own_(own) {}

  // Starts a micro-batch, before any of its gradients is written. Only the `last` starts
  // collectives.
  void BeginMicroBatch(bool last);
  // Declares that the micro-batch has finished the gradients of `segment` and of all later
  // segments.
  void Complete(int64_t segment);
  // Completes the remaining segments (all, on a rank with no micro-batch) and joins the
  // collectives. The store's gradient is then the sum, within its shard.
  void Finish();

 private:
  Tensor BucketOf(Range range) const {
    return (wire_.buffer ? wire_.buffer : store_.gradients()).Columns(range);
  }
  void PutOnWire(const Tensor& gradient, const Tensor& bucket);
  void SumOverDataParallel(Range range);
  void PassSumToCopies();

  Device& device_;
  ParameterStore& store_;
  const ParameterLayout& layout_;
  const ProcessGroups& groups_;
  const int64_t bucket_bytes_;
  const Wire wire_;
  OwnGradient* const own_;
  int64_t micro_batches_ = 0;
  bool last_ = false;
  size_t next_run_ = 0;
  int64_t done_ = 0;  // Elements of this micro-batch's gradient.
};

}  // namespace halfstep
