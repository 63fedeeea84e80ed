// Makes inputs and targets of examples.
#pragma once

#include "worker/data/corpus.h"

namespace halfstep {

// Returns a dataset with one sample for each of `examples`, under the objective in `options`.
StatusOr<std::unique_ptr<Dataset>> ApplyObjective(const DataOptions& options,
                                                  SharedExamples examples);

// Groups consecutive samples of `dataset`, which has one for each of `examples`, into samples of up
// to `max_tokens`. No example may be longer than `max_tokens`.
std::unique_ptr<Dataset> PackSamples(std::unique_ptr<Dataset> dataset, const Examples& examples,
                                     int64_t max_tokens);

// Estimates the mean length of `examples` from a subset, which is the same on every worker.
int64_t MeanTokens(const Examples& examples);

}  // namespace halfstep
