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
  // The arguments of one optimizer step. `gradient_scale` multiplies the stored gradient.
  struct Update {
    int64_t step = 1;
    double learning_rate = 0;
    double gradient_scale = 1;
  };

  // The whole model's gradient norm, and its largest magnitude.
  struct GradientSummary {
    double norm = 0;
    double peak = 0;
    const Parameter* largest = nullptr;    // Which has that peak.
    const Parameter* first_bad = nullptr;  // Whose gradient is not finite.
  };

  // A parameter with a value that does not fit a type, and that value's magnitude.
  struct LargeWeight {
    const Parameter* parameter = nullptr;
    double magnitude = 0;
  };

  // Allocates the buffers for the part of `model` that `parallel` names, loads the frozen weights,
  // and points the parameters at the buffers. Call Initialize or load a checkpoint to fill the
  // masters. `spec` is resolved; `device` and `model` must outlive the store.
  static StatusOr<std::unique_ptr<ParameterStore>> Create(Device& device, const Model& model,
                                                          const v1::JobSpec& spec,
                                                          WeightSource source,
                                                          const ParallelRank& parallel = {});

  // Returns the rank that the store was made for. The store serves any dp_rank with that stage and
  // shard.
  const ParallelRank& parallel() const { return parallel_; }
  const ParameterLayout& layout() const { return layout_; }
  const WeightSource& source() const { return source_; }
  const FrozenWeights& frozen() const { return frozen_; }
  PackedWeights& packed() { return frozen_.packed(); }
  // Returns the device memory in masters, gradients, moments, working copy and frozen weights.
  int64_t bytes() const;
  // Returns the stage's flat gradient buffer, [1, layout().size].
  const Tensor& gradients() const { return gradients_; }

  // Fills this shard's masters from source().
  Status Initialize() { return Fill(source_); }
  // Runs `body` with masters read from `source`, and then restores the old ones. The temporary
  // masters use the gradient buffer, so the gradient is lost.
  Status WithMasters(const WeightSource& source, absl::FunctionRef<Status()> body);

  // Returns views of this shard's masters and moments, for a copy to a new worker. After writing to
  // them, call MastersChanged.
  std::vector<Tensor> StateBuffers() const;
  // Returns StateBuffers() as named tensors, for a checkpoint. After writing, call MastersChanged.
  std::vector<NamedTensor> StateTensors() const;
  // Returns views of this shard's masters, under the model's own names.
  std::vector<NamedTensor> Masters() const { return Named(OwnPartOf(masters_), ""); }
  // Drops the working copy and measures the masters again, after an outside write to them.
  void MastersChanged();
  // Makes the next UseWeights convert the working copy from the masters again.
  void ForgetWeights() { weights_ = {}; }

  // Gives each parameter current weights of type `dtype`. A sharded store gathers them over
  // its stage's workers in `groups`, so all of those must call. An update therefore needs no peer.
  Status UseWeights(DType dtype, const ProcessGroups& groups);

  // Makes the next write to each gradient overwrite it.
  void BeginGradients();

  // Returns the rows in a table of statistics: one for each chunk of the whole model, holding two
  // floats, the sum of squares and the largest magnitude.
  int64_t statistics_rows() const { return std::ssize(layout_.row_owners); }
  // Writes the statistics of `scale` times `buffer`, which has the gradient's layout, to the table
  // `out`. Only the rows of this shard's primary chunks are written.
  void Measure(const Tensor& buffer, double scale, const Tensor& out);
  // Writes the masters' peaks to the rows of `out` that Measure would write. For a weight that the
  // last update held back, the peak is the value that it would have had.
  void MeasureWeights(const Tensor& out);
  // Reduces a downloaded table of gradient `statistics` to the norm and the peak.
  GradientSummary Summarize(std::span<const float> statistics) const;
  // Returns the parameter that `row` of a table of statistics describes.
  const Parameter& OwnerOfRow(int64_t row) const { return *layout_.row_owners[row]; }
  // Returns the first parameter, in forward order, whose peak in `statistics` does not fit `dtype`.
  // A parameter that is not finite comes before all others.
  std::optional<LargeWeight> FindLargeWeight(std::span<const float> statistics, DType dtype) const;

  // Waits for the device, and returns kAborted if a master or a moment is not fit to be saved.
  Status CheckFinite();
  // Waits for the device, and returns whether a frozen weight has changed since it was read.
  StatusOr<bool> HasFrozenDrift();
  // Waits for the device, and returns a hash of the masters, the moments and any frozen drift.
  StatusOr<uint64_t> Digest();
  // For a drill: changes one weight in the middle of the stage, as a failing memory cell might.
  void Corrupt();

  // Runs one optimizer step on this shard, from the stored gradient. No peer takes part.
  void Apply(const Update& update);
  // What the updates' own checksums show, if the job has them.
  struct UpdateCheck {
    std::optional<uint64_t> written;  // Of the state that the last update wrote.
    bool damaged = false;  // An update read other values than the one before had written.
  };
  // Returns what the checksums show. `written` is empty until NoteUpdate has seen the last update.
  UpdateCheck update_check() const {
    return {update_unnoted_ ? std::nullopt : update_check_.written, update_check_.damaged};
  }
  // Adds the last update's checksums to `out`, which is [2, 2] zeroed floats on the device.
  void MeasureUpdate(const Tensor& out);
  // Brings update_check() up to date from `measured`, the downloaded output of MeasureUpdate.
  void NoteUpdate(std::span<const std::byte> measured);

 private:
  ParameterStore(Device& device, const v1::JobSpec& spec, const ParallelRank& parallel,
                 ParameterLayout layout, WeightSource source)
      : device_(device),
        optimizer_(spec.optimizer()),
        seed_(spec.seed()),
        parallel_(parallel),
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
  void Gather(const Tensor& whole, const ProcessGroups& groups) const;

  Device& device_;
  const v1::OptimizerSpec optimizer_;
  const uint64_t seed_;
  const ParallelRank parallel_;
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
