#pragma once

#include <absl/functional/function_ref.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/recipe.h"
#include "worker/engine/checkpoint/checkpoint.h"
#include "worker/engine/parameters/frozen_weights.h"

namespace halfstep {

// The flat buffers behind one stage's parameters. Gradients and the working copy are whole. Moments
// are only the shard's, and so are masters, unless the recipe's passes read them.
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
                                                          WeightSource source,
                                                          const ParallelRank& role = {});

  // As it was made. Unless it is sharded, it serves any lane of its stage.
  const ParallelRank& role() const { return role_; }
  const ParameterLayout& layout() const { return layout_; }
  const WeightSource& source() const { return source_; }
  const FrozenWeights& frozen() const { return frozen_; }
  // Of all the buffers above, and the frozen weights.
  int64_t bytes() const;
  const Tensor& gradients() const { return gradients_; }

  // Fills the masters.
  Status Initialize() { return Fill(source_); }
  // Runs `body` with other masters, which take the place of the gradients meanwhile.
  Status WithMasters(const WeightSource& source, absl::FunctionRef<Status()> body);

  // What a checkpoint or a new worker needs of this shard, whole or by name. After writing to
  // either, call MastersChanged.
  std::vector<Tensor> StateBuffers() const;
  std::vector<NamedTensor> StateTensors() const;
  // The masters, under the model's own names.
  std::vector<NamedTensor> Masters() const { return Named(OwnPartOf(masters_), ""); }
  void MastersChanged();
  // Makes the next UseWeights convert the working copy from the masters again.
  void ForgetWeights() { weights_ = {}; }

  // Gives each parameter current weights of this type. If it is sharded, they are gathered from
  // the `stage`, so all of that calls it. An update therefore needs no peer.
  Status UseWeights(DType dtype, Communicator& stage);

  // From here on, the first write to each gradient overwrites it.
  void BeginGradients();

  // Statistics are two floats for each chunk of the whole model. These write the rows of this
  // shard's primary chunks, and leave the others.
  int64_t statistics_rows() const { return std::ssize(layout_.row_owners); }
  // Those of `scale` times a buffer in the gradient's layout.
  void Measure(const Tensor& buffer, double scale, const Tensor& out);
  // Their peaks are of the masters, or of what the last update would have made of one that it held
  // back.
  void MeasureWeights(const Tensor& out);
  GradientSummary Summarize(std::span<const float> statistics) const;
  const Parameter& OwnerOfRow(int64_t row) const { return *layout_.row_owners[row]; }
  // The first parameter in the order of the forward pass that does not fit in `dtype`. One that is
  // not finite comes before all others.
  std::optional<LargeWeight> FindLargeWeight(std::span<const float> statistics, DType dtype) const;

  // Waits for the device. An error if the state is not fit to be stored.
  Status CheckFinite();
  // Waits for the device. Whether a frozen weight has changed since it was read.
  StatusOr<bool> HasFrozenDrift();
  // Waits for the device. A hash of the masters and the moments, and of any harm to frozen weights.
  StatusOr<uint64_t> Digest();
  // For a drill: changes one weight in the middle of the stage, as a failing memory cell might.
  void Corrupt();

  void Apply(const Update& update);
  // What the updates' own checksums show, if the job has them.
  struct UpdateCheck {
    std::optional<uint64_t> written;  // Of the state that the last update wrote.
    bool damaged = false;  // An update read other values than the one before had written.
  };
  // It has no checksum while the last update's has yet to be noted.
  UpdateCheck update_check() const {
    return {update_unnoted_ ? std::nullopt : update_check_.written, update_check_.damaged};
  }
  // To bring that up to date between two updates, have MeasureUpdate add to two rows of two floats
  // that are zero, and give their bytes to NoteUpdate.
  void MeasureUpdate(const Tensor& out);
  void NoteUpdate(std::span<const std::byte> measured);

 private:
  ParameterStore(Device& device, const v1::JobSpec& spec, const ParallelRank& role,
                 ParameterLayout layout, WeightSource source)
      : device_(device),
        optimizer_(spec.optimizer()),
        seed_(spec.seed()),
        role_(role),
        layout_(std::move(layout)),
        source_(std::move(source)),
        frozen_(device, layout_.frozen) {}
  void Allocate(const Recipe& recipe, bool checks_updates);
  void Bind();
  Status Fill(const WeightSource& source);
  // Of a buffer that is whole, or else only that.
  Tensor OwnPartOf(const Tensor& buffer) const {
    return buffer.columns == layout_.size ? buffer.Columns(layout_.own) : buffer;
  }
  std::vector<NamedTensor> Named(const Tensor& own, const std::string& prefix) const;
  void MeasureOwn(const Tensor& own, double scale, const Tensor& out);
  void Gather(const Tensor& whole, Communicator& stage) const;

  Device& device_;
  const v1::OptimizerSpec optimizer_;
  const uint64_t seed_;
  const ParallelRank role_;
  const ParameterLayout layout_;
  const WeightSource source_;
  FrozenWeights frozen_;
  bool whole_masters_ = true;
  Array chunks_;
  Array masters_;
  Array first_moments_;
  Array second_moments_;
  Array gradients_;
  Array weights_;            // The masters themselves, if they are whole and have the right type.
  Array weight_statistics_;  // By this shard's chunks.
  Array checksums_;          // Of the last update; optional.
  bool update_unnoted_ = false;
  UpdateCheck update_check_;
};

}  // namespace halfstep
