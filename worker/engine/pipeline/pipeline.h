#pragma once

#include <absl/functional/function_ref.h>

#include <deque>

#include "worker/engine/parameters/stages.h"
#include "worker/engine/pipeline/phase_clock.h"
#include "worker/engine/pipeline/stage_runner.h"
#include "worker/engine/pipeline/stage_transport.h"

namespace halfstep {

// Takes a lane's micro-batches through one stage. A whole model is a pipeline of one.
class Pipeline {
 public:
  struct Job {
    StageRunner::Options options;
    int64_t micro_batches = 0;
    absl::FunctionRef<Status(int64_t micro_batch, HostBatch& batch)> load;
    Tensor sums;  // In the last stage, a row gets each micro-batch's summed scores; optional.
    GradientReducer* accumulator = nullptr;
    PhaseClock* clock = nullptr;
  };

  // It allocates, so check the device's status.
  Pipeline(Device& device, const Model& model, const ParallelRank& role, Range segments);

  // Those of the first micro-batch, whose gauges know every site.
  StageRunner& passes() { return flights_.front().passes; }
  void BeginGauges(Gauges::Watch watch = Gauges::Watch::kNothing, kernels::Reading* table = nullptr,
                   int64_t size = 0);
  // Null for a whole model.
  const StageTransport* relay() const { return relay_ ? &*relay_ : nullptr; }

  // Every stage of the lane calls it. An error is `load`'s, and leaves the others waiting.
  Status Run(const Job& job, Communicator& lane);
  // Lets go of the device memory that the last passes hold.
  void Release();

 private:
  // A micro-batch between its forward and its backward pass.
  struct Flight {
    Flight(Device& device, const Model& model, Range segments) : passes(device, model, segments) {}

    StageRunner passes;
    // Only their shapes and slots last beyond the forward pass.
    Bundle input;
    Bundle output;
  };

  Flight& FlightOf(int64_t micro_batch) { return flights_[micro_batch % flights_.size()]; }
  Status Begin(const Job& job, int64_t micro_batch);
  Status Forward(const Job& job, int64_t micro_batch);
  void Backward(const Job& job, int64_t micro_batch);
  Status WithEarlier(const Job& job, const Move& move, Communicator& lane);
  void WithLater(const Move& move, Communicator& lane);

  Device& device_;
  const int stages_;
  const int stage_;
  const Range segments_;
  std::deque<Flight> flights_;
  std::optional<StageTransport> relay_;
  StageTransport::Cargo outgoing_;  // From the last pass, for the next exchange.
  // Kept, so that a step that repeats allocates nothing.
  std::pair<int64_t, bool> scheduled_for_;
  std::vector<Move> moves_;
};

}  // namespace halfstep
