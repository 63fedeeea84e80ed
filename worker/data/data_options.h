#pragma once

#include <memory>
#include <string>

#include "common/objective.h"
#include "common/sandbox.h"
#include "worker/data/progress.h"
#include "worker/tokenizer/codec.h"

namespace halfstep {

// How a job's files become samples for its model.
struct DataOptions {
  Sandbox sandbox;
  // The model's tokenizer, or why there is none. Only token files can do without one.
  StatusOr<std::shared_ptr<const text::Codec>> codec = Invalid("there is no tokenizer");
  Objective objective = Objective::kNextToken;
  int64_t sequence_length = 0;
  int64_t vocabulary = 0;
  int64_t token_types = 0;

  // As in DataSpec; empty for the defaults.
  std::string format;
  std::string text_field;
  std::string target_field;
  bool keeps_references = false;  // For BLEU.
  bool cuts_pairs = false;        // Otherwise a pair that is too long is left out.

  Path cache;  // The folder for tokenised text.
  std::shared_ptr<LoadProgress> progress = std::make_shared<LoadProgress>();
};

}  // namespace halfstep
