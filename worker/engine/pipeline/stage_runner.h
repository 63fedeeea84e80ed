#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <vector>

#include "worker/engine/parameters/gradient_reducer.h"
#include "worker/engine/pipeline/staged_batch.h"

namespace halfstep {

// Runs the forward and backward pass of one micro-batch at a time through a range of segments, and
// keeps its memory between micro-batches. For the device's thread.
class StageRunner {
 public:
  // The settings of one pass. `loss_weight` multiplies the summed loss, and includes the loss
  // scale.
  struct Options {
    const Recipe* recipe = nullptr;
    bool training = false;
    float loss_weight = 0;
    float label_smoothing = 0;
    // Gradient checkpointing: keeps only each segment's input, and runs the segment again just
    // before its backward pass.
    bool recomputes = false;
    // Drills, on the output of the middle segment.
    bool inject_nan = false;
    bool inject_overflow = false;
    bool inject_out_of_memory = false;
  };
  // A callback that sees the `output` of each `segment` in the forward pass.
  using Observer = std::function<void(const Segment& segment, const Bundle& output)>;

  // Runs the whole of `model`, which must outlive the runner.
  StageRunner(Device& device, const Model& model)
      : StageRunner(device, model, {0, std::ssize(model.segments())}) {}
  // Runs only `segments` of `model`, which must outlive the runner.
  StageRunner(Device& device, const Model& model, Range segments)
      : device_(device), model_(model), segments_(segments), tape_(device), staged_(device) {}

  // Returns the host's micro-batch, for the caller to fill before Begin.
  HostBatch& batch() { return host_batch_; }
  TensorMonitors& monitors() { return tape_.monitors(); }
  Tape& tape() { return tape_; }
  // Shows `observer` each segment's output from now on.
  void Observe(Observer observer) { observer_ = std::move(observer); }

  // Drops the last pass, and uploads the batch.
  void Begin(const Options& options);
  // Returns the device's copy of batch(), which is valid until the next Begin or Release.
  const Batch& staged() const { return batch_; }
  // Runs the segments forward from `bundle`, whose variables are on tape(), and returns their
  // output.
  Bundle Run(Bundle bundle);
  // Calls Begin and Run for a whole model, and returns the head's scores.
  Array Forward(const Options& options) {
    Begin(options);
    return Run({}).scores;
  }
  // Runs the segments backward, and tells `reducer`, unless it is null, as each one ends.
  void Backward(GradientReducer* reducer);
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
  // The segment whose output drills spoil. For a stage that has only the head, that is the one
  // before.
  int64_t middle() const {
    return std::min(segments_.begin + (segments_.size() - 1) / 2,
                    std::ssize(model_.segments()) - 2);
  }
  void InjectForwardFault(const Bundle& output);
  void InjectBackwardFault();
  void CorruptElement(const Tensor& tensor, float factor, const kernels::TensorMonitor& monitor);

  Device& device_;
  const Model& model_;
  const Range segments_;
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
