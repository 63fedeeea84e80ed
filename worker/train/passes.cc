#include "worker/train/passes.h"

#include <limits>

namespace halfstep {

// Multiplies one element, of a row that the loss depends on.
void Passes::Spoil(const Tensor& tensor, float factor, const kernels::Gauge& gauge) {
  const int64_t row = host_batch_.scored.empty() ? 0 : host_batch_.scored.front();
  const Tensor element = tensor.Rows({row, row + 1}).Columns({0, 1});
  device_.Run(kernels::Axpby{.alpha = factor, .x = element, .out = element, .gauge = gauge});
}

Array Passes::Forward(const Options& options) {
  options_ = options;
  starts_.clear();
  batch_ = staged_.Upload(host_batch_);
  batch_.loss_weight = options.loss_weight;
  batch_.label_smoothing = options.label_smoothing;
  tape_.Begin(*options.recipe, options.training, RowCountsOf(batch_));
  Bundle bundle;
  for (const Segment& segment : model_.segments()) {
    const size_t index = starts_.size();
    Start& start = starts_.emplace_back(Start{tape_.size()});
    // The last segment differentiates as it goes.
    if (options.recomputes && &segment != &model_.segments().back())
      start.rerun = {tape_.next_slot(), bundle};
    tape_.set_recording(!start.rerun);
    gauges().EnterSegment(index);
    bundle = segment.forward(tape_, batch_, bundle);
    if (!tape_.Wants(bundle.hidden.slot)) start.rerun.reset();
    if (index == middle()) middle_output_ = bundle.hidden.slot;
    if (index == middle() && options.plant_nan)
      Spoil(bundle.hidden.value, std::numeric_limits<float>::quiet_NaN(),
            gauges().OnValue(middle_output_));
    if (index == middle() && options.plant_out_of_memory)
      device_.Allocate(DType::kF32, 1 << 24, 1 << 24);
    if (observer_) observer_(segment, bundle);
  }
  return bundle.scores;
}

void Passes::Release() {
  tape_.Release();
  starts_.clear();
  staged_.Release();
}

void Passes::RunAgain(const Segment& segment, const Rerun& rerun) {
  const double operations = device_.operations();
  tape_.set_recording(true);
  tape_.Rewind(rerun.slot);
  segment.forward(tape_, batch_, rerun.input);
  device_.UncountOperations(operations);
}

void Passes::Backward(Accumulator* accumulator) {
  for (size_t segment = starts_.size(); segment-- > 0;) {
    if (segment == middle() && options_.plant_overflow) {
      // Where all up to the middle is frozen, there is no gradient to spoil.
      if (const Array& gradient = tape_.GradientOf(middle_output_))
        Spoil(gradient, std::numeric_limits<float>::infinity(),
              gauges().OnGradient(middle_output_, gradient.dtype));
    }
    Start& start = starts_[segment];
    if (start.rerun)
      RunAgain(model_.segments()[segment], *std::exchange(start.rerun, std::nullopt));
    tape_.BackwardTo(start.tape_size);
    if (accumulator != nullptr) accumulator->Complete(segment);
  }
}

}  // namespace halfstep
