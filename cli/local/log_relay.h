#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/files.h"

namespace halfstep::cli {

// Reads the lines that another process adds to a log, from the time that this object is made.
class LogRelay {
 public:
  explicit LogRelay(Path log);

  // Returns the lines that have ended since the last call. Of a line that a progress bar has drawn
  // over, only the last drawing is left.
  std::vector<std::string> TakeLines();

 private:
  Path log_;
  int64_t offset_ = 0;
  std::string unfinished_;
};

}  // namespace halfstep::cli
