#pragma once

#include "worker/data/data_options.h"
#include "worker/data/examples.h"
#include "worker/data/tally.h"

namespace halfstep {

// Joins the plain text and token files `paths` into one stream of tokens, and cuts the stream into
// windows. For next-token prediction, window i predicts tokens iT+1 to iT+T from tokens iT to
// iT+T-1. For masked prediction, windows lie end to end, each within the tokenizer's special
// tokens. Adds what it notices to `tally`.
StatusOr<std::unique_ptr<Examples>> OpenTextWindows(const DataOptions& options,
                                                    std::span<const Path> paths, Tally& tally);

}  // namespace halfstep
