#pragma once

#include "worker/data/data_options.h"
#include "worker/data/examples.h"
#include "worker/data/tally.h"

namespace halfstep {

// Joins plain text and token files into one stream of tokens, and cuts it into windows. For next
// tokens, window i predicts tokens iT+1 to iT+T from tokens iT to iT+T-1. For masked ones, windows
// lie end to end, each within the tokenizer's frame.
StatusOr<std::unique_ptr<Examples>> OpenTextWindows(const DataOptions& options,
                                                    std::span<const Path> paths, Tally& tally);

}  // namespace halfstep
