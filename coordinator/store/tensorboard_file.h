#pragma once

#include "common/files.h"
#include "halfstep/v1/history.pb.h"

namespace halfstep::coordinator {

// A job's scalars, as an event file for TensorBoard.
class TensorBoardFile {
 public:
  // Starts a new file in `folder`, named after the event `first`, which the caller then appends.
  static StatusOr<TensorBoardFile> Create(const Path& folder, const v1::Event& first);

  // Returns whether `event` has anything to show in TensorBoard.
  static bool Shows(const v1::Event& event);
  // Writes the scalars of `event`.
  Status Append(const v1::Event& event);

 private:
  explicit TensorBoardFile(File file) : file_(std::move(file)) {}

  File file_;
};

}  // namespace halfstep::coordinator
