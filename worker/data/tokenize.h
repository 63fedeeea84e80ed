#pragma once

#include "worker/data/example_maker.h"

namespace halfstep {

// Returns the tokens of the file `path`: from the cache if it has them for this content and these
// `options`, and otherwise made on all cores. `translations` is the target file for
// TextForm::kParallel.
StatusOr<TokenCache> Tokenize(const DataOptions& options, TextForm form, const Path& path,
                              const Path& translations = {});

}  // namespace halfstep
