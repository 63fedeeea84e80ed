#pragma once

#include <utility>

#include "worker/data/data_options.h"
#include "worker/data/examples.h"
#include "worker/data/tally.h"

namespace halfstep {

struct CorpusFiles {
  std::string key;  // The job's, for errors and notes.
  std::vector<std::string> patterns;
  std::vector<std::string> translations;  // Likewise, for parallel text.
};

using SharedExamples = std::shared_ptr<const Examples>;

// Opens files of any format, and adds to `findings` what it met, cut or left out. Every error that
// is about the files is kInvalidArgument.
StatusOr<SharedExamples> OpenCorpus(const DataOptions& options, const CorpusFiles& files,
                                    CorpusFindings& findings);

// A file that both sets of patterns take in, under any names, if there is one.
std::optional<Path> FindSharedFile(const Sandbox& sandbox, const CorpusFiles& one,
                                   const CorpusFiles& other);

// What is left to train on, and the share that is held out. That is the end of a stream of text, or
// else a scattering, since files of examples are often sorted. Neither depends on a job's seed.
StatusOr<std::pair<SharedExamples, SharedExamples>> HoldOut(const SharedExamples& all,
                                                            double fraction);

// Uniformly random tokens, for trying a model without data.
SharedExamples RandomExamples(const DataOptions& options, int64_t count);

}  // namespace halfstep
