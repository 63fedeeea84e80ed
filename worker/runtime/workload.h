#pragma once

#include <memory>

#include "common/sandbox.h"
#include "worker/train/trainer.h"

namespace halfstep {

// A job's model, data and optimizer state on one device. For the device's thread.
struct Workload {
  // Checks the model and the data, and allocates; the weights are left to fill. `spec` is resolved.
  // Without data.train, the tokens are random.
  static StatusOr<Workload> Load(Device& device, const v1::JobSpec& spec, const Sandbox& sandbox);

  int32_t sequence_length = 0;
  std::unique_ptr<Model> model;
  std::unique_ptr<Dataset> train;
  std::unique_ptr<Dataset> valid;  // Optional.
  std::unique_ptr<ParameterStore> store;
  std::unique_ptr<Trainer> trainer;
};

}  // namespace halfstep
