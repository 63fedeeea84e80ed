#pragma once

#include <functional>
#include <string>

#include "halfstep/v1/job_spec.pb.h"
#include "worker/engine/generate/search.h"
#include "worker/tokenizer/codec.h"

namespace halfstep {

// Returns the beam search settings of the resolved `spec`, for a `model` that translates.
StatusOr<BeamOptions> BeamOptionsFor(const v1::JobSpec& spec, const Model& model,
                                     const text::Codec& codec);

// Returns `text` with line breaks turned into spaces, and its ends trimmed.
std::string AsOneLine(const std::string& text);

// Prompts that have been checked against a model, which continues them, translates them or fills
// their masks, by what it was made for.
class Prompts {
 public:
  // Tokenises and checks the prompts of `sample`. `spec` gives the seed and the beam search
  // settings. `codec` must outlive the result.
  static StatusOr<Prompts> Prepare(const v1::SampleSpec& sample, const v1::JobSpec& spec,
                                   const Model& model, const text::Codec& codec);

  // Returns one text for each prompt, or kCancelled once `wanted` returns false.
  StatusOr<std::vector<std::string>> Answer(Decoder& decoder,
                                            const std::function<bool()>& wanted) const;

 private:
  explicit Prompts(const text::Codec& codec) : codec_(&codec) {}
  Status ReadOptions(const v1::SampleSpec& sample, const v1::JobSpec& spec, const Model& model);
  StatusOr<Ids> Encode(text::Encoder& encoder, const std::string& prompt, const Model& model) const;
  StatusOr<std::string> AnswerOne(Decoder& decoder, size_t index) const;

  const text::Codec* codec_;
  bool chats_ = false;
  SamplingOptions sampling_;
  BeamOptions beams_;
  std::vector<Ids> prompts_;  // Empty for a blank line that is to be translated.
};

}  // namespace halfstep
