#pragma once

#include <memory>
#include <span>
#include <string>

#include "common/sandbox.h"
#include "worker/data/dataset.h"

namespace halfstep {

struct TextSource {
  std::string key;  // The job's key, for errors.
  Sandbox sandbox;
  std::vector<std::string> patterns;
  int64_t sequence_length = 0;
  int64_t vocabulary = 0;
};

// Joins the files into one stream of tokens and cuts it into windows: window i predicts tokens
// iT+1 to iT+T from tokens iT to iT+T-1. Every error is kInvalidArgument.
StatusOr<std::unique_ptr<Dataset>> OpenTextWindows(const TextSource& source);

}  // namespace halfstep
