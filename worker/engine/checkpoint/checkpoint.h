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
  // This is one of `copies` workers that hold `tensors` alike, and `rank` names its file. They must
  // stay as they are until Detach or Write has ended.
  CheckpointShare(Device& device, std::span<const NamedTensor> tensors, int copy, int copies,
                  int rank);

  int64_t bytes() const;
  // Copies them to the host, so that training may go on and any thread may call Write.
  Status Detach();
  // Returns the files that it wrote: none if there are more ranks than tensors. It adds one to
  // `activity` for each block.
  StatusOr<std::vector<store::v1::Shard>> Write(const Path& folder,
                                                std::atomic<int64_t>& activity) const;

 private:
  Device& device_;
  const int rank_;
  std::vector<NamedTensor> tensors_;
  HostBuffer copy_;  // Their floats, end to end.
};

// Fills every one of `tensors` from a checkpoint, and verifies the files that it reads. kDataLoss
// if they are damaged.
Status LoadCheckpoint(Device& device, std::span<const NamedTensor> tensors, const Path& folder);

// Verifies all of one. It calls `progress`, if that is given, as it goes.
StatusOr<StoredTensors> OpenCheckpoint(const Path& folder, const std::function<void()>& progress);

// As WriteSafetensors, but it does not begin a file that would fill the disk, which others need
// too.
StatusOr<WrittenFile> WriteIfThereIsRoom(const Path& path, std::span<const TensorInfo> tensors,
                                         const TensorSource& source);

// The elements fill `to` as FP32. It waits for the device.
Status DownloadAsFloats(Device& device, const Tensor& from, std::span<std::byte> to);

// Fills `tensors`, all of which must be stored. kDataLoss if one is not, or has another shape.
Status LoadTensors(Device& device, std::span<const NamedTensor> tensors,
                   const StoredTensors& stored);

}  // namespace halfstep
