#pragma once

#include "common/files.h"
#include "halfstep/v1/history.pb.h"

namespace halfstep::coordinator {

// A job's scalars, as an event file for TensorBoard.
class TensorBoardFile {
 public:
  // Starts a new file in the folder, named after the first event that it will get.
  static StatusOr<TensorBoardFile> Create(const Path& folder, const v1::Event& first);

  // Whether an event has anything to show.
  static bool Shows(const v1::Event& event);
  Status Append(const v1::Event& event);

 private:
  explicit TensorBoardFile(File file) : file_(std::move(file)) {}

  File file_;
};

}  // namespace halfstep::coordinator
