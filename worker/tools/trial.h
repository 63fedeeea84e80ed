#pragma once

#include <vector>

#include "worker/engine/workload.h"

namespace halfstep {

// A job on one device, with no coordinator and no peers.
class Trial {
 public:
  // `spec` is resolved. Without a checkpoint, the weights are its initial ones.
  static StatusOr<Trial> Start(Device& device, v1::JobSpec spec, const Sandbox& sandbox = {},
                               const Path& checkpoint = {});

  // With every default filled in.
  const v1::JobSpec& spec() const { return spec_; }
  const Workload& workload() const { return workload_; }
  // The attempt on the first batch, to change as needed.
  worker::v1::TrainTask& task() { return task_; }

  StatusOr<worker::v1::Trained> Attempt();
  void Apply(double learning_rate);
  // Moves the task's scale to where the adaptive policy would, unless the job's is static.
  Status FindScale();

  // These wait for the device.
  StatusOr<std::vector<float>> Download(const Tensor& tensor, double factor = 1) const;
  StatusOr<std::vector<float>> UnscaledGradient(const Parameter& parameter) const;

 private:
  Trial(Device& device, v1::JobSpec spec, Workload workload);

  Device* device_;
  v1::JobSpec spec_;
  Workload workload_;
  worker::v1::TrainTask task_;
  int64_t step_ = 0;
};

}  // namespace halfstep
