#pragma once

#include <memory>
#include <optional>

#include "halfstep/v1/worker_service.pb.h"
#include "worker/train/findings.h"
#include "worker/train/phase_clock.h"
#include "worker/train/readout.h"
#include "worker/train/reduce_check.h"
#include "worker/train/work.h"

namespace halfstep {

// One rank's share of attempts and validations, for any model. It decides nothing: the weights
// change only in Apply.
class Trainer {
 public:
  // `spec` is resolved. It allocates what its collectives need, so check the device's status.
  Trainer(Device& device, const Model& model, ParameterStore& store, const v1::JobSpec& spec);

  // Leaves the whole batch's gradient, times gradient_scale(), in the store, unless it reports that
  // the loss or the norm is not finite. A rank that fails still takes part in every collective, so
  // its peers do not hang. After kResourceExhausted it is ready to try again.
  Status Train(const v1::TrainTask& task, const Dataset& data, Communicator& communicator,
               v1::Trained& result);
  double gradient_scale() const { return gradient_scale_; }

  // Applies the gradient that Train left.
  void Apply(const v1::Decision& decision);

  // Scores this rank's share of the samples.
  Status Evaluate(const v1::EvaluateTask& task, const Dataset& data,
                  const Communicator& communicator, v1::Scores& result);

  // Gives the model its weights for a recipe.
  StatusOr<const Recipe*> UseRecipe(const std::string& name);
  // Lets go of what the last pass holds, as after running out of memory.
  void Release();

  void Observe(Passes::Observer observer) { passes_.Observe(std::move(observer)); }

 private:
  bool exact() const { return wire_.dtype == DType::kI64; }
  double loss_quantum() const { return exact() ? 0x1p-16 : 0; }

  StatusOr<Work> Prepare(const v1::TrainTask& task, const Dataset& data,
                         const Communicator& communicator);
  // Returns the rows of the readout that the gauges have, after `other_rows` are made room for.
  Range BeginReadout(Gauges::Watch watch, int64_t other_rows);
  Status Load(const Work& work, int64_t slice);
  // Writes each micro-batch's summed loss and hits to a row of `sums`, if that is given, and
  // finishes `accumulator`.
  Status RunPasses(const Work& work, const Tensor& sums, Accumulator& accumulator);
  Status SumPlainly(const Work& work, Communicator& communicator);
  Accumulator::Wire WireFor(const Work& work, const Communicator& communicator);
  Status Attempt(const Work& work, Communicator& communicator, v1::Trained& result);

  // Finds the cause of whatever is wrong with an attempt whose numbers are in `result`.
  Status Examine(const Work& work, const Accumulator::Wire& wire, int ranks, double wire_peak,
                 v1::Trained& result);
  void ReportReadings(const Work& work, const Findings& findings, v1::Trained& result) const;
  // Runs the rank's micro-batches again with every gauge on, to find what the first time only
  // showed the signs of. It spoils the gradient.
  Status Autopsy(const Work& work, v1::Trained& result);
  // After an autopsy that found nothing, which leaves the rank's own gradient.
  Status BlameLargestGradient(double peak, v1::Trained& result);

  Device& device_;
  const Model& model_;
  ParameterStore& store_;
  const uint64_t seed_;
  const int64_t bucket_bytes_;
  const float label_smoothing_;
  Passes passes_;
  Readout readout_;
  Array wire_;  // If the sum over the ranks has a type of its own.
  std::optional<ReduceCheck> check_;
  double gradient_scale_ = 1;
  PhaseClock clock_{device_};
};

}  // namespace halfstep
