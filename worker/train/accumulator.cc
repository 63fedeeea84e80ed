#include "worker/train/accumulator.h"

namespace halfstep {

Accumulator::Accumulator(Device& device, const Model& model, ParameterStore& store,
                         Communicator& communicator, int64_t bucket_bytes, const Wire& wire)
    : device_(device),
      model_(model),
      store_(store),
      communicator_(communicator),
      bucket_bytes_(bucket_bytes),
      wire_(wire) {}

void Accumulator::BeginMicroBatch(bool last) {
  if (micro_batches_++ == 0 || wire_.exact()) store_.BeginGradients();
  last_ = last;
  open_segments_ = last || wire_.exact() ? model_.segments().size() : 0;
  done_ = 0;
}

void Accumulator::Complete(size_t segment) {
  while (open_segments_ > segment) {
    --open_segments_;
    for (Parameter* parameter : model_.segments()[open_segments_].parameters) {
      // With its spare rows, which may hold a NaN from an earlier attempt's sum.
      if (!parameter->frozen && !parameter->BeginGradientWrite())
        device_.Zero(parameter->gradient.Rows({0, parameter->padded_rows()}));
    }
    const Range ready{done_, store_.ReadyAfter(open_segments_)};
    const Tensor gradient = store_.gradients().Columns(ready);
    const Tensor bucket = wire_.buffer ? wire_.buffer.Columns(ready) : gradient;
    if (bucket.bytes() < (open_segments_ == 0 ? 1 : bucket_bytes_)) continue;
    if (wire_.buffer) PutOnWire(gradient, bucket);
    if (last_) communicator_.AllReduce(bucket);
    done_ = ready.end;
  }
}

void Accumulator::PutOnWire(const Tensor& gradient, const Tensor& bucket) {
  const auto factor = static_cast<float>(wire_.factor);
  if (wire_.exact()) {
    device_.Run(kernels::FixedPointAdd{.x = gradient,
                                       .scale = factor,
                                       .limit = wire_.limit,
                                       .sums = bucket,
                                       .accumulate = micro_batches_ > 1,
                                       .gauge = wire_.gauge});
  } else {
    device_.Run(
        kernels::Axpby{.alpha = factor, .x = gradient, .out = bucket, .gauge = wire_.gauge});
  }
}

void Accumulator::Finish() {
  if (!last_) BeginMicroBatch(/*last=*/true);
  Complete(0);
  communicator_.Join();
  const auto factor = static_cast<float>(1 / wire_.factor);
  if (wire_.exact()) {
    device_.Run(
        kernels::FixedPointRead{.sums = wire_.buffer, .scale = factor, .out = store_.gradients()});
  } else if (wire_.buffer) {
    device_.Run(kernels::Axpby{.alpha = factor, .x = wire_.buffer, .out = store_.gradients()});
  }
}

}  // namespace halfstep
