#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <vector>

#include "worker/engine/parameters/gradient_reducer.h"
#include "worker/engine/pipeline/staged_batch.h"

namespace halfstep {

// The forward and backward pass over one micro-batch at a time, through a run of segments. It keeps
// its memory between them.
class StageRunner {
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

  StageRunner(Device& device, const Model& model)
      : StageRunner(device, model, {0, std::ssize(model.segments())}) {}
  StageRunner(Device& device, const Model& model, Range segments)
      : device_(device), model_(model), segments_(segments), tape_(device), staged_(device) {}

  // Fill it before Begin.
  HostBatch& batch() { return host_batch_; }
  Gauges& gauges() { return tape_.gauges(); }
  Tape& tape() { return tape_; }
  // Shows it each segment's output from now on.
  void Observe(Observer observer) { observer_ = std::move(observer); }

  // Drops the last pass, and uploads the batch.
  void Begin(const Options& options);
  const Batch& staged() const { return batch_; }
  // Runs the segments forward, from variables of the tape.
  Bundle Run(Bundle bundle);
  // Both, for a whole model. Returns the head's scores.
  Array Forward(const Options& options) {
    Begin(options);
    return Run({}).scores;
  }
  // Tells `accumulator`, if there is one, as each segment ends.
  void Backward(GradientReducer* accumulator);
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
  void PlantForward(const Bundle& output);
  void PlantBackward();
  void Spoil(const Tensor& tensor, float factor, const kernels::Gauge& gauge);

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
