#pragma once

#include <memory>
#include <optional>

#include "worker/engine/checkpoint/stored_tensors.h"
#include "worker/engine/nn/model.h"
#include "worker/engine/parameters/peft_adapter.h"

namespace halfstep {

// Where a model's weights come from, in FP32 and a piece at a time: checkpoints, or else a stored
// adapter, or else a pretrained model, or else a draw that depends only on the seed, the name and
// the index.
class WeightSource {
 public:
  // A pretrained tensor that training has no use for, and the export keeps.
  struct Carried {
    std::string name;
    std::vector<int64_t> shape;
    std::vector<float> values;
  };

  // Draws every parameter from `seed`, until UsePretrained or UseCheckpoints gives it values.
  explicit WeightSource(uint64_t seed) : seed_(seed) {}
  // Makes a source for a dry run, whose Upload writes nothing.
  WeightSource() = default;

  // Finds each parameter under the names that files have had for it, and adds to `notes` what is
  // left over on either side. If the vocabulary `may_grow`, tokens that the tensors lack get the
  // mean of the others' rows, as from `resize_token_embeddings`.
  Status UsePretrained(const Model& model, StoredTensors tensors, bool may_grow,
                       std::vector<std::string>& notes);
  // Takes the parameters that `adapter` has from there. `model` must have been built for it.
  Status UseAdapter(const Model& model, PeftAdapter adapter);
  // Returns the name of one of `tensors` that `model` ties to another although their values differ,
  // or an empty string.
  static StatusOr<std::string> FindUntied(const Model& model, const StoredTensors& tensors);
  // Returns the first token that the pretrained model had no row for, if the vocabulary has grown.
  std::optional<int64_t> first_new_token() const { return first_new_token_; }
  // Verifies the checkpoints in `folders`, and takes the trained parameters from their mean. Calls
  // `progress`, if set, as it goes.
  Status UseCheckpoints(const Model& model, std::span<const Path> folders,
                        const std::function<void()>& progress = nullptr);

  // Fills `out` with the elements of `parameter` from `first` on.
  Status Read(const Parameter& parameter, int64_t first, std::span<float> out) const;
  // Fills the dense tensor `to` with the elements of `parameter` from `first` on. `inspect`, if
  // set, sees each block of values first and may refuse it.
  Status Upload(Device& device, const Parameter& parameter, int64_t first, const Tensor& to,
                const std::function<Status(std::span<const float>)>& inspect = nullptr) const;

  // Returns the pretrained tensors that only the export needs.
  const std::vector<Carried>& carried() const { return *carried_; }

 private:
  struct Stored {
    std::string name;
    int64_t elements = 0;
    std::vector<float> filling;  // Repeated, it makes up the elements past those.
  };

  StatusOr<std::vector<float>> MeanOverTokens(const std::string& name, int64_t tokens,
                                              int64_t width) const;
  Status Grow(const Parameter& parameter, const std::vector<int64_t>& shape, Stored& stored);
  Status ReadPretrained(const Stored& stored, int64_t first, std::span<float> out) const;
  Status SortLeftovers(const Model& model, std::vector<std::string>& notes);

  std::optional<uint64_t> seed_;
  std::shared_ptr<const StoredTensors> pretrained_;
  std::map<const Parameter*, Stored> stored_;
  std::shared_ptr<const PeftAdapter> adapter_;
  std::optional<int64_t> first_new_token_;
  std::shared_ptr<std::vector<Carried>> carried_ = std::make_shared<std::vector<Carried>>();
  std::vector<std::shared_ptr<const StoredTensors>> checkpoints_;
};

}  // namespace halfstep
