// Moves named tensors between a device and files, a block at a time. Files hold FP32, whether the
// device has FP32 or FP16, so that they do not depend on the recipe.
#pragma once

#include <atomic>
#include <span>
#include <string>
#include <vector>

#include "common/files.h"
#include "common/host.h"
#include "halfstep/store/v1/checkpoint.pb.h"
#include "kernels/device.h"
#include "worker/engine/checkpoint/stored_tensors.h"

namespace halfstep {

// A view of all or part of a tensor on the device, with its name and whole shape in a checkpoint.
struct NamedTensor {
  std::string name;
  std::vector<int64_t> shape;
  Tensor data;  // One row that holds its elements from `first` on, or some of them.
  int64_t first = 0;
  bool primary = true;  // Otherwise another worker saves it.
};

// One rank's part of a checkpoint.
class CheckpointShare {
 public:
  // Picks the share of `tensors` that falls to worker number `copy` of the `copies` that hold them
  // alike. `rank` names the file. The tensors must not change until Detach or Write has returned.
  CheckpointShare(Device& device, std::span<const NamedTensor> tensors, int copy, int copies,
                  int rank);

  // Returns the size of the share as FP32.
  int64_t bytes() const;
  // Copies the share to the host, so that training may go on and any thread may call Write.
  Status Detach();
  // Writes the share into `folder`, and returns the files written: none if the share is empty.
  // Increments `activity` for each block.
  StatusOr<std::vector<store::v1::Shard>> Write(const Path& folder,
                                                std::atomic<int64_t>& activity) const;

 private:
  Device& device_;
  const int rank_;
  std::vector<NamedTensor> tensors_;
  HostBuffer copy_;  // Their floats, end to end.
};

// Fills all of `tensors` from the checkpoint in `folder`, and verifies the files that it reads.
// Returns kDataLoss if they are damaged.
Status LoadCheckpoint(Device& device, std::span<const NamedTensor> tensors, const Path& folder);

// Opens the checkpoint in `folder` and verifies every file, calling `progress`, if set, as it goes.
StatusOr<StoredTensors> OpenCheckpoint(const Path& folder, const std::function<void()>& progress);

// Calls WriteSafetensors, or returns kResourceExhausted if the file would fill the disk.
StatusOr<WrittenFile> WriteIfThereIsRoom(const Path& path, std::span<const TensorInfo> tensors,
                                         const TensorSource& source);

// Waits for `device`, and fills `to` with the elements of `from` as FP32.
Status DownloadAsFloats(Device& device, const Tensor& from, std::span<std::byte> to);

// Fills `tensors` from `stored`. Returns kDataLoss if one is missing or has another shape.
Status LoadTensors(Device& device, std::span<const NamedTensor> tensors,
                   const StoredTensors& stored);

}  // namespace halfstep
