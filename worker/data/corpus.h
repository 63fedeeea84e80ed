#pragma once

#include <utility>

#include "worker/data/data_options.h"
#include "worker/data/examples.h"
#include "worker/data/tally.h"

namespace halfstep {

// The files of a training or validation set, as paths or globs.
struct CorpusFiles {
  std::string key;  // The job's, for errors and notes.
  std::vector<std::string> patterns;
  // The target files of parallel text; otherwise empty.
  std::vector<std::string> translations;
};

using SharedExamples = std::shared_ptr<const Examples>;

// Opens `files` in any format, and adds to `findings` what was met, cut or left out. Every error
// that is about the files is kInvalidArgument.
StatusOr<SharedExamples> OpenCorpus(const DataOptions& options, const CorpusFiles& files,
                                    CorpusFindings& findings);

// Returns a file that both `one` and `other` match, under any names, if there is one.
std::optional<Path> FindSharedFile(const Sandbox& sandbox, const CorpusFiles& one,
                                   const CorpusFiles& other);

// Splits `all` into the examples to train on and the `fraction` to validate on. The held-out part
// is the end of a stream of text, or else a scattered choice, since files of examples are often
// sorted. Neither depends on a job's seed.
StatusOr<std::pair<SharedExamples, SharedExamples>> HoldOut(const SharedExamples& all,
                                                            double fraction);

// Returns `count` examples of uniformly random tokens, for trying a model without data.
SharedExamples RandomExamples(const DataOptions& options, int64_t count);

}  // namespace halfstep
