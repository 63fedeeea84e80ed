#include "worker/engine/pipeline/stage_runner.h"

#include <limits>

namespace halfstep {

// Multiplies one element, of a row that the loss depends on.
void StageRunner::CorruptElement(const Tensor& tensor, float factor,
                                 const kernels::TensorMonitor& monitor) {
  const int64_t row = host_batch_.scored.empty() ? 0 : host_batch_.scored.front();
  const Tensor element = tensor.Rows({row, row + 1}).Columns({0, 1});
  device_.Run(kernels::Axpby{.alpha = factor, .x = element, .out = element, .monitor = monitor});
}

void StageRunner::InjectForwardFault(const Bundle& output) {
  middle_output_ = output.hidden.slot;
  if (options_.inject_nan)
    CorruptElement(output.hidden.value, std::numeric_limits<float>::quiet_NaN(),
                   monitors().OnValue(middle_output_));
  if (options_.inject_out_of_memory) device_.Allocate(DType::kF32, 1 << 24, 1 << 24);
}

void StageRunner::InjectBackwardFault() {
  // Where all up to the middle is frozen, there is no gradient to spoil.
  const Array& gradient = tape_.GradientOf(middle_output_);
  if (options_.inject_overflow && gradient)
    CorruptElement(gradient, std::numeric_limits<float>::infinity(),
                   monitors().OnGradient(middle_output_, gradient.dtype));
}

void StageRunner::Begin(const Options& options) {
  options_ = options;
  starts_.clear();
  batch_ = staged_.Upload(host_batch_);
  batch_.loss_weight = options.loss_weight;
  batch_.label_smoothing = options.label_smoothing;
  tape_.Begin(*options.recipe, options.training, RowCountsOf(batch_));
}

Bundle StageRunner::Run(Bundle bundle) {
  if (middle() < segments_.begin) InjectForwardFault(bundle);
  for (int64_t index = segments_.begin; index < segments_.end; ++index) {
    const Segment& segment = model_.segments()[index];
    Start& start = starts_.emplace_back(Start{tape_.size()});
    // The last segment differentiates as it goes.
    if (options_.recomputes && &segment != &model_.segments().back())
      start.rerun = {tape_.next_slot(), bundle};
    tape_.set_recording(!start.rerun);
    monitors().EnterSegment(index);
    bundle = segment.forward(tape_, batch_, bundle);
    if (!tape_.Wants(bundle.hidden.slot)) start.rerun.reset();
    if (index == middle()) InjectForwardFault(bundle);
    if (observer_) observer_(segment, bundle);
  }
  return bundle;
}

void StageRunner::Release() {
  tape_.Release();
  starts_.clear();
  staged_.Release();
}

void StageRunner::RunAgain(const Segment& segment, const Rerun& rerun) {
  const double operations = device_.operations();
  tape_.set_recording(true);
  tape_.Rewind(rerun.slot);
  segment.forward(tape_, batch_, rerun.input);
  device_.UncountOperations(operations);
}

void StageRunner::Backward(GradientReducer* reducer) {
  for (int64_t segment = segments_.end; segment-- > segments_.begin;) {
    if (segment == middle()) InjectBackwardFault();
    Start& start = starts_[segment - segments_.begin];
    if (start.rerun)
      RunAgain(model_.segments()[segment], *std::exchange(start.rerun, std::nullopt));
    tape_.BackwardTo(start.tape_size);
    if (reducer != nullptr) reducer->Complete(segment);
  }
  if (middle() < segments_.begin) InjectBackwardFault();
}

}  // namespace halfstep
