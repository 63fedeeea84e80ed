#include "worker/engine/generate/answers.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include <algorithm>

#include "common/spec/inputs.h"
#include "common/text.h"

namespace halfstep {
namespace {

constexpr int64_t kDefaultNewTokens = 100;

}  // namespace

StatusOr<BeamOptions> BeamOptionsFor(const v1::JobSpec& spec, const Model& model,
                                     const text::Codec& codec) {
  const Ids suffix = codec.SentenceSuffix();
  if (!codec.decoder_start || suffix.empty())
    return Invalid("model.config needs a decoder_start_token_id and an eos_token_id");
  const v1::ValidateSpec& validate = spec.validate();
  BeamOptions options{
      .beams = validate.has_beam_size() ? validate.beam_size() : kDefaultBeamSize,
      .length_penalty = validate.has_length_penalty() ? validate.length_penalty() : 1,
      .start = codec.Prefix(),
      .end = suffix.front()};
  options.start.insert(options.start.begin(), *codec.decoder_start);
  if (std::max(options.end, std::ranges::max(options.start)) >= model.vocabulary ||
      std::ssize(options.start) > model.positions)
    return Invalid("the tokens that start and end a translation do not fit the model");
  return options;
}

StatusOr<Prompts> Prompts::Prepare(const v1::SampleSpec& sample, const v1::JobSpec& spec,
                                   const Model& model, const text::Codec& codec) {
  Prompts prompts(codec);
  HS_RETURN_IF_ERROR(prompts.ReadOptions(sample, spec, model));
  text::Encoder encoder(codec.tokenizer);
  for (const std::string& prompt : sample.prompts()) {
    StatusOr<Ids> ids = prompts.Encode(encoder, prompt, model);
    if (!ids.ok())
      return Invalid("the prompt \"{}\" {}", Abridge(prompt, 60), Message(ids.status()));
    prompts.prompts_.push_back(*std::move(ids));
  }
  return prompts;
}

Status Prompts::ReadOptions(const v1::SampleSpec& sample, const v1::JobSpec& spec,
                            const Model& model) {
  const bool draws = sample.temperature() > 0 || sample.has_top_k();
  if (model.objective != Objective::kNextToken && (draws || sample.chat()))
    return Invalid(
        "temperature, top_k and chat are for models that continue text, which this one does not; "
        "leave them out");
  if (model.objective == Objective::kMaskedToken && sample.has_tokens())
    return Invalid("tokens has no effect on a model that fills masks; leave it out");
  if (model.objective == Objective::kTranslation) {
    HS_ASSIGN_OR_RETURN(beams_, BeamOptionsFor(spec, model, *codec_));
    beams_.max_tokens = sample.tokens();
  }
  sampling_ = {.max_tokens = sample.has_tokens() ? sample.tokens() : kDefaultNewTokens,
               .temperature = sample.has_temperature() ? sample.temperature()
                              : draws                  ? 1
                                                       : 0,
               .top_k = sample.top_k(),
               .stops = codec_->stops,
               .key = ChildKey(spec.seed(), "sampling")};
  chats_ = sample.chat();
  if (!chats_) return OkStatus();
  HS_RETURN_IF_ERROR(codec_->chat.status());
  std::ranges::copy(codec_->chat->turn_ends(), std::back_inserter(sampling_.stops));
  return OkStatus();
}

StatusOr<Ids> Prompts::Encode(text::Encoder& encoder, const std::string& prompt,
                              const Model& model) const {
  const bool translates = model.objective == Objective::kTranslation;
  const bool fills = model.objective == Objective::kMaskedToken;
  std::string text = translates ? std::string(absl::StripAsciiWhitespace(prompt)) : prompt;
  if (translates && text.empty()) return Ids();
  if (fills && codec_->tokenizer.is_bytes()) absl::StrReplaceAll({{"[MASK]", "\xff"}}, &text);
  if (chats_) {
    const nlohmann::ordered_json turn = {{"role", "user"}, {"content", prompt}};
    HS_ASSIGN_OR_RETURN(
        text, codec_->chat->Prompt({{"messages", nlohmann::ordered_json::array({turn})}}));
  }
  Ids ids;
  HS_RETURN_IF_ERROR(encoder.Encode(text, ids));
  const Ids prefix = chats_ ? Ids() : codec_->Prefix();
  const Ids suffix = translates ? codec_->SentenceSuffix() : fills ? codec_->Suffix() : Ids();
  codec_->StripFrame(prefix, suffix, ids);
  ids.insert(ids.begin(), prefix.begin(), prefix.end());
  ids.insert(ids.end(), suffix.begin(), suffix.end());
  if (ids.empty() && codec_->end) ids.push_back(*codec_->end);  // As between two documents.
  if (ids.empty()) return Invalid("has no tokens");
  if (fills && std::ranges::count(ids, codec_->mask.value_or(-1)) == 0)
    return Invalid("has no mask token to fill, such as [MASK]");
  if (std::ssize(ids) > model.positions)
    return Invalid("has {} tokens, but the model has {} positions", ids.size(), model.positions);
  if (std::ranges::max(ids) >= model.vocabulary)
    return Invalid("has the token id {}, but the model has only {} tokens", std::ranges::max(ids),
                   model.vocabulary);
  return ids;
}

StatusOr<std::string> Prompts::AnswerOne(Decoder& decoder, size_t index) const {
  Ids ids = prompts_[index];
  if (decoder.model().objective == Objective::kNextToken) {
    SamplingOptions options = sampling_;
    options.key = ChildKey(options.key, index);
    HS_ASSIGN_OR_RETURN(const Ids more, Sample(decoder, ids, options));
    return codec_->tokenizer.Decode(more, /*continues=*/!chats_);
  }
  Ids places;
  for (int32_t place = 0; place < std::ssize(ids); ++place) {
    if (ids[place] == codec_->mask) places.push_back(place);
  }
  HS_RETURN_IF_ERROR(decoder.Read(ids, places));
  for (int64_t i = 0; i < std::ssize(places); ++i)
    ids[places[i]] = static_cast<int32_t>(std::ranges::max_element(decoder.logits(i)) -
                                          decoder.logits(i).begin());
  return codec_->tokenizer.Decode(ids);
}

StatusOr<std::vector<std::string>> Prompts::Answer(Decoder& decoder,
                                                   const std::function<bool()>& wanted) const {
  Status abandoned = absl::CancelledError("its client has gone");
  std::vector<std::string> texts(prompts_.size());
  if (decoder.model().objective != Objective::kTranslation) {
    for (size_t index = 0; index < texts.size(); ++index) {
      if (!wanted()) return abandoned;
      HS_ASSIGN_OR_RETURN(texts[index], AnswerOne(decoder, index));
    }
    return texts;
  }
  std::vector<int64_t> lengths(prompts_.size());
  std::ranges::transform(prompts_, lengths.begin(), std::ranges::ssize);
  for (std::vector<int64_t>& batch : BatchByLength(lengths, decoder.model(), beams_)) {
    if (!wanted()) return abandoned;
    std::erase_if(batch, [&](int64_t index) { return lengths[index] == 0; });
    if (batch.empty()) continue;
    std::vector<Ids> sources(batch.size());
    std::ranges::transform(batch, sources.begin(), [&](int64_t index) { return prompts_[index]; });
    HS_ASSIGN_OR_RETURN(const std::vector<Ids> translations, SearchBeams(decoder, sources, beams_));
    for (size_t i = 0; i < batch.size(); ++i)
      texts[batch[i]] = AsOneLine(codec_->tokenizer.Decode(translations[i]));
  }
  return texts;
}

std::string AsOneLine(const std::string& text) {
  return std::string(
      absl::StripAsciiWhitespace(absl::StrReplaceAll(text, {{"\n", " "}, {"\r", " "}})));
}

}  // namespace halfstep
