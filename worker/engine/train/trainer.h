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

// One rank's share of attempts and validations, for any model and any stage of it. It decides
// nothing: the weights change only in Apply.
class Trainer {
 public:
  // `spec` is resolved. It allocates what its collectives need, so check the device's status.
  Trainer(Device& device, const Model& model, ParameterStore& store, const v1::JobSpec& spec);

  // Leaves the whole batch's gradient, times gradient_scale(), in the store, unless it reports that
  // the loss or the norm is not finite. A rank that runs out of memory still takes part in every
  // collective, so its peers do not hang, and is then ready to try again.
  Status Train(const worker::v1::TrainTask& task, const Dataset& data, const ProcessGroups& team,
               worker::v1::Trained& result);
  Status Train(const worker::v1::TrainTask& task, const Dataset& data, Communicator& all,
               worker::v1::Trained& result) {
    return Train(task, data, ProcessGroups(all), result);
  }
  double gradient_scale() const { return gradient_scale_; }

  // Applies the gradient that Train left.
  void Apply(const worker::v1::Decision& decision);

  // Waits for the device, and brings the store's update_check() up to date. Train does that too.
  Status CheckUpdate();

  // Scores this lane's share of the samples.
  Status Evaluate(const worker::v1::EvaluateTask& task, const Dataset& data,
                  const ProcessGroups& team, worker::v1::Scores& result);

  // Gives the model its weights for a recipe. All of the team calls it.
  StatusOr<const Recipe*> UseRecipe(const std::string& name, const ProcessGroups& team);
  // Lets go of what the last pass holds.
  void Release();
  // Makes the device usable again after it has run out of memory.
  void RecoverFromShortage();

  const StageTransport* relay() const { return pipeline_.relay(); }
  void Observe(StageRunner::Observer observer) { pipeline_.passes().Observe(std::move(observer)); }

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
                         const ProcessGroups& team);
  // Returns the rows of the readout that the gauges have, after `other_rows` are made room for.
  Range BeginReadout(Gauges::Watch watch, int64_t other_rows);
  Findings FindingsIn(Range readings);
  // Writes each micro-batch's summed loss and hits to a row of `sums`, if that is given, and
  // finishes `accumulator`, if that is.
  Status RunPasses(const Work& work, const Tensor& sums, GradientReducer* accumulator);
  Status SumPlainly(const Work& work);
  GradientReducer::Wire WireFor(const Work& work);
  Overview TakeOverview(const ProcessGroups& team, const Tensor& sums);
  Status Attempt(const Work& work, worker::v1::Trained& result);
  void ReportReadings(const Work& work, const Findings& findings,
                      worker::v1::Trained& result) const;

  // autopsy.cc: finds the cause of whatever is wrong with an attempt whose numbers are in `result`.
  Status Examine(const Work& work, const GradientReducer::Wire& wire, double wire_peak,
                 const Overview& overview, worker::v1::Trained& result);
  // Runs the rank's micro-batches again with every gauge on, to find what the first time only
  // showed the signs of. It spoils the gradient.
  Status LocateNonFinite(const Work& work, worker::v1::Trained& result);
  // As LocateNonFinite, but over all the micro-batches at once, together with the lane's other
  // stages. It finds the tensor and the magnitude, and not the sample.
  Status Replay(const Work& work, worker::v1::Trained& result);
  // After an autopsy that found nothing, which leaves the rank's own gradient.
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
  Array wire_;      // If the sum over the ranks has a type of its own.
  Array overview_;  // If the state is in parts, whose ranks sum their overviews.
  std::optional<ReduceCheck> check_;
  double gradient_scale_ = 1;
  PhaseClock clock_{device_};
};

}  // namespace halfstep
