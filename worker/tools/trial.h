#pragma once

#include <vector>

#include "worker/engine/workload.h"

namespace halfstep {

// A job on one device, with no coordinator and no peers.
class Trial {
 public:
  // Loads the resolved `spec` onto `device`, whole and unsharded. The weights come from
  // `checkpoint`, or else are the job's initial ones. `device` must outlive the trial.
  static StatusOr<Trial> Start(Device& device, v1::JobSpec spec, const Sandbox& sandbox = {},
                               const Path& checkpoint = {});

  // Returns the job as it runs, with every default filled in.
  const v1::JobSpec& spec() const { return spec_; }
  const Workload& workload() const { return workload_; }
  // Returns the task that Attempt runs, on the first batch. The caller may change it.
  worker::v1::TrainTask& task() { return task_; }

  // Runs task() forward and backward, and leaves the gradient on the device.
  StatusOr<worker::v1::Trained> Attempt();
  // Applies the last attempt's gradient at `learning_rate`, without clipping.
  void Apply(double learning_rate);
  // Moves the task's scale to where the adaptive policy would, unless the job's is static.
  Status FindScale();

  // Waits for the device, and returns `factor` times the elements of `tensor`.
  StatusOr<std::vector<float>> Download(const Tensor& tensor, double factor = 1) const;
  // Waits for the device, and returns the gradient of `parameter` without the loss scale.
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
