#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "worker/train/accumulator.h"
#include "worker/train/staged_batch.h"

namespace halfstep {

// The forward and backward pass over one micro-batch at a time. It keeps its memory between them.
class Passes {
 public:
  struct Options {
    const Recipe* recipe = nullptr;
    bool training = false;
    float loss_weight = 0;
    float label_smoothing = 0;
    // Keeps only each segment's input, and runs it again just before its backward pass.
    bool recomputes = false;
    // Drills, on the output of the middle segment.
    bool plant_nan = false;
    bool plant_overflow = false;
    bool plant_out_of_memory = false;
  };
  using Observer = std::function<void(const Segment& segment, const Bundle& output)>;

  Passes(Device& device, const Model& model)
      : device_(device), model_(model), tape_(device), staged_(device) {}

  // Fill it before Forward.
  HostBatch& batch() { return host_batch_; }
  Gauges& gauges() { return tape_.gauges(); }
  // Shows it each segment's output from now on.
  void Observe(Observer observer) { observer_ = std::move(observer); }

  // Returns kernels::CrossEntropy's results.
  Array Forward(const Options& options);
  // Tells `accumulator`, if there is one, as each segment ends.
  void Backward(Accumulator* accumulator);
  // Lets go of the device memory that the last pass holds.
  void Release();

 private:
  // What a segment needs to run again.
  struct Rerun {
    Slot slot{};
    Bundle input;
  };
  struct Start {
    size_t tape_size = 0;
    std::optional<Rerun> rerun;
  };

  void RunAgain(const Segment& segment, const Rerun& rerun);
  size_t middle() const { return (model_.segments().size() - 1) / 2; }
  void Spoil(const Tensor& tensor, float factor, const kernels::Gauge& gauge);

  Device& device_;
  const Model& model_;
  Tape tape_;
  Observer observer_;
  Options options_;
  HostBatch host_batch_;
  StagedBatch staged_;
  Batch batch_;
  std::vector<Start> starts_;
  Slot middle_output_{};
};

}  // namespace halfstep
