#pragma once

#include <absl/functional/function_ref.h>

#include <deque>

#include "worker/engine/parameters/stages.h"
#include "worker/engine/pipeline/phase_clock.h"
#include "worker/engine/pipeline/stage_runner.h"
#include "worker/engine/pipeline/stage_transport.h"

namespace halfstep {

// Takes one data-parallel rank's micro-batches through one stage. A whole model is a pipeline of
// one stage. For the device's thread.
class Pipeline {
 public:
  // The arguments of Run. `load` fills a cleared batch; `reducer` and `clock` are optional.
  struct Job {
    StageRunner::Options options;
    int64_t micro_batches = 0;
    absl::FunctionRef<Status(int64_t micro_batch, HostBatch& batch)> load;
    Tensor sums;  // In the last stage, a row gets each micro-batch's summed scores; optional.
    GradientReducer* reducer = nullptr;
    PhaseClock* clock = nullptr;
  };

  // Runs `segments` of `model` as the stage that `parallel` names. The constructor allocates, so
  // check the device's status.
  Pipeline(Device& device, const Model& model, const ParallelRank& parallel, Range segments);

  // Returns the runner of the first micro-batch, whose monitors know every site.
  StageRunner& runner() { return flights_.front().runner; }
  // Calls TensorMonitors::Begin for every runner, so that all micro-batches share `table`.
  void BeginMonitors(TensorMonitors::Watch watch = TensorMonitors::Watch::kNothing,
                     kernels::TensorStats* table = nullptr, int64_t size = 0);
  // Returns the link to the neighbouring stages, or null for a whole model.
  const StageTransport* transport() const { return transport_ ? &*transport_ : nullptr; }

  // Runs all micro-batches of `job`. Every rank of `pipeline` must call. An error comes from
  // `job.load`, and leaves the other stages waiting.
  Status Run(const Job& job, Communicator& pipeline);
  // Lets go of the device memory that the last passes hold.
  void Release();

 private:
  // A micro-batch between its forward and its backward pass.
  struct InFlight {
    InFlight(Device& device, const Model& model, Range segments)
        : runner(device, model, segments) {}

    StageRunner runner;
    // Only their shapes and slots last beyond the forward pass.
    Bundle input;
    Bundle output;
  };

  InFlight& InFlightOf(int64_t micro_batch) { return flights_[micro_batch % flights_.size()]; }
  Status Begin(const Job& job, int64_t micro_batch);
  Status Forward(const Job& job, int64_t micro_batch);
  void Backward(const Job& job, int64_t micro_batch);
  Status ExchangeWithPrevious(const Job& job, const Move& move, Communicator& pipeline);
  void ExchangeWithNext(const Move& move, Communicator& pipeline);

  Device& device_;
  const int stages_;
  const int stage_;
  const Range segments_;
  std::deque<InFlight> flights_;
  std::optional<StageTransport> transport_;
  StageTransport::Payload outgoing_;  // From the last pass, for the next exchange.
  // Kept, so that a step that repeats allocates nothing.
  std::pair<int64_t, bool> scheduled_for_;
  std::vector<Move> moves_;
};

}  // namespace halfstep
