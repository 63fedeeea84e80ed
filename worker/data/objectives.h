// Makes inputs and targets of examples.
#pragma once

#include "worker/data/corpus.h"

namespace halfstep {

// One sample for each example.
StatusOr<std::unique_ptr<Dataset>> ApplyObjective(const DataOptions& options,
                                                  SharedExamples examples);

// One sample for each run of examples that has up to `most_tokens`, which must hold any one of
// them. `dataset` has a sample for each.
std::unique_ptr<Dataset> PackSamples(std::unique_ptr<Dataset> dataset, const Examples& examples,
                                     int64_t most_tokens);

// An estimate from some of them, which is the same on every worker.
int64_t MeanTokens(const Examples& examples);

}  // namespace halfstep
