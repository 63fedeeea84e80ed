#pragma once

#include <memory>

#include "worker/collectives/rendezvous.h"
#include "worker/engine/workload.h"

namespace halfstep {

// A worker's copy of one job, or of its part of that: model, data and optimizer state. It outlives
// generations. For the device's thread.
class Replica {
 public:
  // Checks the model and the data, and allocates. The weights come with Join. Sets `fewest_shards`
  // as in Report, even if that is why it fails.
  static StatusOr<std::unique_ptr<Replica>> Create(
      Device& device, const worker::v1::FormTask& form, int32_t& fewest_shards,
      std::shared_ptr<LoadProgress> progress = std::make_shared<LoadProgress>());

  // Leaves the last generation, connects to the new one, and gets the state from where `form` says.
  Status Join(const worker::v1::FormTask& form, const std::shared_ptr<Rendezvous>& rendezvous,
              const std::string& host, worker::v1::Formed& result);

  // Any task but a FormTask. After a snapshot that is reported as pending, call TakeSnapshot.
  Status Run(const worker::v1::Plan& plan, worker::v1::Report& report);
  // Updates the weights with the last attempt's gradient.
  void Apply(const worker::v1::Decision& decision) { workload_.trainer->Apply(decision); }
  // Reports the checksum of the last update, and whether the state has been found damaged.
  Status ReportChecks(const worker::v1::Plan& plan, worker::v1::Report& report);
  // A hash of the masters and moments. It waits for the device.
  StatusOr<uint64_t> Digest() { return workload_.store->Digest(); }
  // The copy that a pending snapshot made, which the caller is to write. Null if there is none.
  std::shared_ptr<const CheckpointShare> TakeSnapshot() { return std::move(snapshot_); }

 private:
  Replica(Device& device, Workload workload, const v1::JobSpec& spec, Sandbox sandbox);
  void GreetNeighbours();
  void TransferState(const worker::v1::FormTask& form);
  Status Describe(worker::v1::Formed& result);
  Status Train(const worker::v1::TrainTask& task, worker::v1::Trained& result);
  Status Save(const worker::v1::Plan& plan, worker::v1::Saved& saved);
  StatusOr<WeightSource> MeanOf(const google::protobuf::RepeatedPtrField<std::string>& checkpoints);
  Status Export(const worker::v1::SaveTask& task, worker::v1::Saved& saved);
  Status Evaluate(const worker::v1::EvaluateTask& task, worker::v1::Scores& result);
  Status Score(const worker::v1::EvaluateTask& task, worker::v1::Scores& result);
  Decoder::Stage DecoderStage() const;
  Status Sample(const worker::v1::SampleTask& task, v1::Generated& result);

  Device& device_;
  v1::JobSpec spec_;  // With the micro-batch and the recomputation of the last attempt.
  Workload workload_;
  const double peak_flops_;
  const DType export_type_;
  const Sandbox sandbox_;
  std::shared_ptr<const CheckpointShare> snapshot_;
  int32_t fitting_micro_size_ = 0;
  uint64_t frozen_fingerprint_ = 0;  // Of all stages.
  // NCCL's running out of memory ends the generation. The next generation's first attempt reports
  // it as any other lack of memory, so that the coordinator makes the step smaller.
  Status unreported_shortage_;
  std::optional<ProcessGroups> groups_;  // Last, as it may still be using the buffers.
};

}  // namespace halfstep
