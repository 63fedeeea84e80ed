// What a job's special tokens mean for its export and for its frozen weights.

#pragma once

#include <optional>
#include <set>
#include <string>

#include "worker/engine/checkpoint/model_folder.h"
#include "worker/engine/parameters/weight_source.h"
#include "worker/tokenizer/codec.h"

namespace halfstep {

// Edits generation_config.json in `files`, so that `transformers` stops at the tokens where
// Halfstep's own generation stops. If the job has `chats`, those include the tokens that end a
// turn.
Status DescribeStops(const Model& model, const text::Codec& codec, bool chats, SmallFiles& files);

// Returns a warning if some of the added `tokens` in the data were never trained, and the job keeps
// their rows frozen. The model then cannot tell them apart, and so never learns to end its turn.
StatusOr<std::optional<std::string>> FindUntrainedTokens(const Model& model,
                                                         const WeightSource& weights,
                                                         const text::Tokenizer& tokenizer,
                                                         const std::set<int32_t>& tokens);

}  // namespace halfstep
