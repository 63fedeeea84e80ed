#pragma once

#include <memory>
#include <optional>

#include "worker/io/stored_tensors.h"
#include "worker/nn/model.h"

namespace halfstep {

// Where a model's weights come from, in FP32 and a piece at a time: checkpoints, or else a
// pretrained model, or else a draw that depends only on the seed, the name and the index.
class WeightSource {
 public:
  // A pretrained tensor that training has no use for, and the export keeps.
  struct Carried {
    std::string name;
    std::string stored_name;
    std::vector<int64_t> shape;
  };

  explicit WeightSource(uint64_t seed) : seed_(seed) {}
  // For a dry run: it uploads nothing.
  WeightSource() = default;

  // Finds each parameter under the names that files have had for it, and adds to `notes` what is
  // left over on either side.
  Status UsePretrained(const Model& model, StoredTensors tensors, std::vector<std::string>& notes);
  // The parameters that are not frozen come from the mean of these, which it verifies.
  Status UseCheckpoints(const Model& model, std::span<const Path> folders,
                        const std::function<void()>& progress = nullptr);

  Status Read(const Parameter& parameter, int64_t first, std::span<float> out) const;
  // Fills `to`, which is dense, with the elements from `first` on. `see`, if it is given, may
  // refuse values.
  Status Upload(Device& device, const Parameter& parameter, int64_t first, const Tensor& to,
                const std::function<Status(std::span<const float>)>& see = nullptr) const;

  const std::vector<Carried>& carried() const { return carried_; }
  Status Read(const Carried& tensor, int64_t first, std::span<float> out) const {
    return pretrained_->Read(tensor.stored_name, first, out);
  }

 private:
  Status SortLeftovers(const Model& model, std::vector<std::string>& notes);

  std::optional<uint64_t> seed_;
  std::shared_ptr<const StoredTensors> pretrained_;
  std::map<const Parameter*, std::string> stored_names_;
  std::vector<Carried> carried_;
  std::vector<std::shared_ptr<const StoredTensors>> checkpoints_;
};

}  // namespace halfstep
