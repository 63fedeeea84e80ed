#pragma once

#include <memory>
#include <optional>

#include "halfstep/worker/v1/messages.pb.h"
#include "worker/engine/pipeline/pipeline.h"
#include "worker/engine/train/findings.h"
#include "worker/engine/train/readout.h"
#include "worker/engine/train/reduce_check.h"
#include "worker/engine/train/work.h"

namespace halfstep {

// Runs one rank's share of attempts and validations, for any model and any stage of it. The trainer
// decides nothing: the weights change only in Apply. For the device's thread.
class Trainer {
 public:
  // `spec` is resolved; `model` and `store` must outlive the trainer. The constructor allocates
  // what the collectives need, so check the device's status.
  Trainer(Device& device, const Model& model, ParameterStore& store, const v1::JobSpec& spec);

  // Runs one attempt of `task`, fills `result`, and leaves the whole batch's gradient, times
  // gradient_scale(), in the store, unless the loss or the norm is not finite. All ranks of
  // `groups` must call. A rank that runs out of memory still takes part in every collective, so its
  // peers do not hang, and is then ready to try again.
  Status Train(const worker::v1::TrainTask& task, const Dataset& data, const ProcessGroups& groups,
               worker::v1::Trained& result);
  // Runs one attempt where every rank of `all` has the whole model.
  Status Train(const worker::v1::TrainTask& task, const Dataset& data, Communicator& all,
               worker::v1::Trained& result) {
    return Train(task, data, ProcessGroups(all), result);
  }
  // Returns the factor by which the last attempt's stored gradient exceeds the true one.
  double gradient_scale() const { return gradient_scale_; }

  // Applies the gradient that Train left.
  void Apply(const worker::v1::Decision& decision);

  // Waits for the device, and brings the store's update_check() up to date. Train does that too.
  Status CheckUpdate();

  // Adds the scores of this data-parallel rank's share of `data` to `result`. All ranks must call.
  Status Evaluate(const worker::v1::EvaluateTask& task, const Dataset& data,
                  const ProcessGroups& groups, worker::v1::Scores& result);

  // Gives the model its weights for the recipe `name`, and returns the recipe. All ranks must call.
  StatusOr<const Recipe*> UseRecipe(const std::string& name, const ProcessGroups& groups);
  // Lets go of what the last pass holds.
  void Release();
  // Makes the device usable again after it has run out of memory.
  void RecoverFromShortage();

  // Returns the link to the neighbouring stages, or null for a whole model.
  const StageTransport* transport() const { return pipeline_.transport(); }
  // Shows `observer` each segment's output from now on. With stages, it sees only some
  // micro-batches.
  void Observe(StageRunner::Observer observer) { pipeline_.runner().Observe(std::move(observer)); }

 private:
  // What every rank learns of an attempt, wherever each part of it was.
  struct Overview {
    Range gradients;  // Rows of the readout, as ParameterStore's statistics.
    Range weights;
    Range ranks;  // One row: the sum of their losses, and how many have not run out of memory.
  };

  bool exact() const { return wire_.dtype == DType::kI64; }
  double loss_quantum() const { return exact() ? 0x1p-16 : 0; }

  StatusOr<Work> Prepare(const worker::v1::TrainTask& task, const Dataset& data,
                         const ProcessGroups& groups);
  // Returns the rows of the readout that the monitors have, after `other_rows` are made room for.
  Range BeginReadout(TensorMonitors::Watch watch, int64_t other_rows);
  Findings FindingsIn(Range stats);
  // Writes each micro-batch's summed loss and hits to a row of `sums`, if that is given, and
  // finishes `reducer`, if that is.
  Status RunMicroBatches(const Work& work, const Tensor& sums, GradientReducer* reducer);
  Status SumPlainly(const Work& work);
  GradientReducer::Wire WireFor(const Work& work);
  Overview TakeOverview(const ProcessGroups& groups, const Tensor& sums);
  Status Attempt(const Work& work, worker::v1::Trained& result);
  // Adds what the task wants for the account of a spike.
  void ReportDetails(const Work& work, const Overview& overview, worker::v1::Trained& result) const;
  void ReportStats(const Work& work, const Findings& findings, worker::v1::Trained& result) const;

  // Finds the cause of whatever is wrong with an attempt whose numbers are in `result`.
  Status DiagnoseAttempt(const Work& work, const GradientReducer::Wire& wire, double wire_peak,
                         const Overview& overview, worker::v1::Trained& result);
  // Runs the rank's micro-batches again with every monitor on, to find what the first time only
  // showed the signs of. Overwrites the gradient.
  Status LocateNonFinite(const Work& work, worker::v1::Trained& result);
  // As LocateNonFinite, but over all the micro-batches at once, together with the pipeline's other
  // stages. Finds the tensor and the magnitude, and not the sample.
  Status Replay(const Work& work, worker::v1::Trained& result);
  // Names a parameter after LocateNonFinite has found nothing and left the rank's own gradient.
  Status BlameLargestGradient(double peak, worker::v1::Trained& result);

  Device& device_;
  const Model& model_;
  ParameterStore& store_;
  const uint64_t seed_;
  const int64_t bucket_bytes_;
  const float label_smoothing_;
  const bool checks_updates_;
  Pipeline pipeline_;
  Readout readout_;
  OwnGradient own_gradient_;
  Array wire_;      // If the sum over the ranks has a type of its own.
  Array overview_;  // If the state is in parts, whose ranks sum their overviews.
  std::optional<ReduceCheck> check_;
  double gradient_scale_ = 1;
  PhaseClock clock_{device_};
};

}  // namespace halfstep
