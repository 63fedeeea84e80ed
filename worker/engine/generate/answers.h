#pragma once

#include <functional>
#include <string>

#include "halfstep/v1/job_spec.pb.h"
#include "worker/engine/generate/search.h"
#include "worker/tokenizer/codec.h"

namespace halfstep {

// For a model that translates. `spec` is resolved.
StatusOr<BeamOptions> BeamOptionsFor(const v1::JobSpec& spec, const Model& model,
                                     const text::Codec& codec);

// A translation as a line of a file.
std::string AsOneLine(const std::string& text);

// Prompts that have been checked against a model, which continues them, translates them or fills
// their masks, by what it was made for.
class Prompts {
 public:
  // `sample` holds them, and `spec` the seed and the beams' settings. `codec` must outlive this.
  static StatusOr<Prompts> Prepare(const v1::SampleSpec& sample, const v1::JobSpec& spec,
                                   const Model& model, const text::Codec& codec);

  // A text for each. It gives up when they are no longer `wanted`.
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
