#pragma once

#include <absl/functional/function_ref.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/recipe.h"
#include "halfstep/v1/job_spec.pb.h"
#include "worker/io/checkpoint.h"
#include "worker/train/frozen_weights.h"

namespace halfstep {

// The flat buffers behind a model's trained parameters: masters, moments, gradients and the working
// copy. They share one layout, in the order that the backward pass completes the gradients, so what
// is ready to exchange is always a prefix.
class ParameterStore {
 public:
  struct Update {
    int64_t step = 1;
    double learning_rate = 0;
    double gradient_scale = 1;
  };

  struct GradientSummary {
    double norm = 0;
    double peak = 0;
    const Parameter* largest = nullptr;    // Which has that peak.
    const Parameter* first_bad = nullptr;  // Whose gradient is not finite.
  };

  struct LargeWeight {
    const Parameter* parameter = nullptr;
    double magnitude = 0;
  };

  // The masters are uninitialised, and the moments zero. `spec` is resolved.
  static StatusOr<std::unique_ptr<ParameterStore>> Create(Device& device, const Model& model,
                                                          const v1::JobSpec& spec,
                                                          WeightSource source);

  const WeightSource& source() const { return source_; }
  const FrozenWeights& frozen() const { return frozen_; }
  // Of those that are trained.
  int64_t parameter_count() const;
  // Of all the buffers above, and the frozen weights.
  int64_t bytes() const;
  const Tensor& gradients() const { return gradients_; }
  // The gradients up to here are complete once this segment's backward pass has run.
  int64_t ReadyAfter(size_t segment) const { return ready_after_[segment]; }

  // Fills the masters.
  Status Initialize() { return Fill(source_); }
  Status Fill(const WeightSource& source);
  // Runs `body` with other masters, which take the place of the gradients meanwhile.
  Status WithMasters(const WeightSource& source, absl::FunctionRef<Status()> body);

  // What a checkpoint or a new worker needs, whole or by name. After writing to either, call
  // MastersChanged.
  std::vector<Tensor> StateBuffers() const;
  std::vector<NamedTensor> StateTensors() const;
  // The masters, under the model's own names.
  std::vector<NamedTensor> Masters() const { return Named(masters_, ""); }
  void MastersChanged();

  // Gives each parameter current weights of this type.
  Status UseWeights(DType dtype);

  // From here on, the first write to each gradient overwrites it.
  void BeginGradients();

  // Statistics are statistics_rows() rows of two floats.
  int64_t statistics_rows() const { return chunks_.rows; }
  // Starts those of `scale` times a buffer in the gradient's layout.
  void Measure(const Tensor& buffer, double scale, const Tensor& out);
  GradientSummary Summarize(std::span<const float> statistics) const;
  const Parameter& OwnerOfRow(int64_t row) const { return *chunk_owners_[row]; }

  // Their peaks are of the masters, or of what the last update would have made of one that it held
  // back.
  const Tensor& weight_statistics() const { return weight_statistics_; }
  // From those, the first parameter in the order of the forward pass that does not fit in `dtype`.
  // One that is not finite comes before all others.
  std::optional<LargeWeight> FindLargeWeight(std::span<const float> statistics, DType dtype) const;
  // Waits for the device. An error if the state is not fit to be stored.
  Status CheckFinite();
  // Waits for the device. A hash of the masters and the moments, and of any harm to frozen weights.
  StatusOr<uint64_t> Digest();
  // For a drill: changes one weight in the middle of the model, as a failing memory cell might.
  void Corrupt();

  void Apply(const Update& update);

 private:
  struct Placement {
    Parameter* parameter;
    Range range;
  };

  ParameterStore(Device& device, const Model& model, const v1::JobSpec& spec, WeightSource source)
      : device_(device),
        optimizer_(spec.optimizer()),
        seed_(spec.seed()),
        source_(std::move(source)),
        frozen_(device, model) {}
  void Bind();
  int64_t Place(const Model& model);
  void Allocate(DType masters, int64_t size);
  Status CutChunks();
  std::vector<NamedTensor> Named(const Tensor& buffer, const std::string& prefix) const;

  Device& device_;
  const v1::OptimizerSpec optimizer_;
  const uint64_t seed_;
  const WeightSource source_;
  FrozenWeights frozen_;
  std::vector<Placement> placements_;
  std::vector<int64_t> ready_after_;
  Array chunks_;
  std::vector<const Parameter*> chunk_owners_;
  Array masters_;
  Array first_moments_;
  Array second_moments_;
  Array gradients_;
  Array weights_;  // The masters themselves, if they have the right type.
  Array weight_statistics_;
};

}  // namespace halfstep
