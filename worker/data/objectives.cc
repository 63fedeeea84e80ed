#include "worker/data/objectives.h"

#include <algorithm>

namespace halfstep {
namespace {

class FromExamples : public Dataset {
 public:
  explicit FromExamples(SharedExamples examples) : examples_(std::move(examples)) {}

  int64_t size() const final { return examples_->size(); }
  std::string fingerprint() const final { return examples_->fingerprint(); }
  std::optional<SampleLocation> Locate(int64_t sample) const final {
    return examples_->Locate(sample);
  }
  int64_t CountTargets(int64_t sample) const override {
    return examples_->SizeOf(sample).predicted;
  }
  int64_t CountInputs(int64_t sample) const override { return examples_->SizeOf(sample).tokens; }

  Status Append(int64_t sample, uint64_t key, HostBatch& batch) const final {
    HS_RETURN_IF_ERROR(examples_->Read(sample, batch.scratch));
    Lay(batch.scratch, key, batch);
    return OkStatus();
  }

 protected:
  const Examples& examples() const { return *examples_; }
  static std::span<int32_t> Unmarked(std::span<int32_t> tokens) {
    for (int32_t& token : tokens) token = IdIn(token);
    return tokens;
  }

 private:
  // It may spoil `tokens`.
  virtual void Lay(std::span<int32_t> tokens, uint64_t key, HostBatch& batch) const = 0;

  const SharedExamples examples_;
};

class NextTokens final : public FromExamples {
 public:
  using FromExamples::FromExamples;

  // The last token is only a target.
  int64_t CountInputs(int64_t sample) const override {
    return examples().SizeOf(sample).tokens - 1;
  }

 private:
  void Lay(std::span<int32_t> tokens, uint64_t key, HostBatch& batch) const override {
    if (examples().uniform()) return batch.AppendShifted(Unmarked(tokens), key);
    for (size_t i = 1; i < tokens.size(); ++i) {
      if (IsContext(tokens[i])) continue;
      batch.scored.push_back(static_cast<int32_t>(batch.tokens.ids.size() + i - 1));
      batch.targets.push_back(IdIn(tokens[i]));
    }
    batch.tokens.Append(Unmarked(tokens.first(tokens.size() - 1)), key);
  }
};

// BERT's: 15% of the tokens are predicted. Of those, 80% show the mask, 10% a random token, and 10%
// themselves. Their number is fixed, so that a batch's targets can be counted without drawing them.
class MaskedTokens final : public FromExamples {
 public:
  MaskedTokens(SharedExamples examples, int32_t mask, int64_t vocabulary, int32_t last_type)
      : FromExamples(std::move(examples)),
        mask_(mask),
        vocabulary_(vocabulary),
        last_type_(last_type) {}

  int64_t CountTargets(int64_t sample) const override {
    return ShareOf(examples().SizeOf(sample).predicted);
  }

 private:
  static int64_t ShareOf(int64_t tokens) { return std::max<int64_t>(1, (15 * tokens + 50) / 100); }

  void Lay(std::span<int32_t> tokens, uint64_t key, HostBatch& batch) const override {
    int64_t left = std::ranges::count(tokens, false, &IsContext);
    int64_t wanted = ShareOf(left);
    const uint64_t masks = ChildKey(key, "masks");
    for (size_t i = 0; i < tokens.size(); ++i) {
      batch.types.push_back((tokens[i] & kSecondTypeMark) != 0 ? last_type_ : 0);
      const uint64_t draws = ChildKey(masks, i);
      // Each is taken with the chance that makes every set of that size equally likely.
      if (IsContext(tokens[i]) || static_cast<int64_t>(ChildKey(draws, 0) % left--) >= wanted)
        continue;
      --wanted;
      batch.scored.push_back(static_cast<int32_t>(batch.tokens.ids.size() + i));
      batch.targets.push_back(IdIn(tokens[i]));
      const uint64_t tenth = ChildKey(draws, 1) % 10;
      if (tenth < 9)
        tokens[i] = tenth < 8 ? mask_ : static_cast<int32_t>(ChildKey(draws, 2) % vocabulary_);
    }
    batch.tokens.Append(Unmarked(tokens), key);
  }

  const int32_t mask_;
  const int64_t vocabulary_;
  const int32_t last_type_;
};

class Translations final : public FromExamples {
 public:
  Translations(SharedExamples examples, int32_t start)
      : FromExamples(std::move(examples)), start_(start) {}

 private:
  void Lay(std::span<int32_t> tokens, uint64_t key, HostBatch& batch) const override {
    const int64_t source = std::ranges::count_if(tokens, &IsContext);
    batch.source.Append(Unmarked(tokens).first(source), ChildKey(key, "source"));
    tokens[source - 1] = start_;
    batch.AppendShifted(tokens.subspan(source - 1), key);
  }

  const int32_t start_;
};

class Packs final : public Dataset {
 public:
  Packs(std::unique_ptr<Dataset> inner, std::vector<int64_t> starts)
      : inner_(std::move(inner)), starts_(std::move(starts)) {}

  int64_t size() const override { return std::ssize(starts_) - 1; }
  std::string fingerprint() const override { return inner_->fingerprint() + ":packed"; }
  std::optional<SampleLocation> Locate(int64_t sample) const override {
    return inner_->Locate(starts_[sample]);
  }

  int64_t CountTargets(int64_t sample) const override {
    int64_t targets = 0;
    for (int64_t at = starts_[sample]; at < starts_[sample + 1]; ++at)
      targets += inner_->CountTargets(at);
    return targets;
  }

  int64_t CountInputs(int64_t sample) const override {
    int64_t inputs = 0;
    for (int64_t at = starts_[sample]; at < starts_[sample + 1]; ++at)
      inputs += inner_->CountInputs(at);
    return inputs;
  }

  Status Append(int64_t sample, uint64_t key, HostBatch& batch) const override {
    for (int64_t at = starts_[sample]; at < starts_[sample + 1]; ++at)
      HS_RETURN_IF_ERROR(inner_->Append(at, ChildKey(key, at), batch));
    return OkStatus();
  }

 private:
  const std::unique_ptr<Dataset> inner_;
  const std::vector<int64_t> starts_;
};

}  // namespace

StatusOr<std::unique_ptr<Dataset>> ApplyObjective(const DataOptions& options,
                                                  SharedExamples examples) {
  if (options.objective == Objective::kNextToken)
    return std::make_unique<NextTokens>(std::move(examples));
  HS_RETURN_IF_ERROR(options.codec.status());
  const text::Codec& codec = **options.codec;
  if (options.objective == Objective::kTranslation) {
    if (codec.decoder_start.value_or(INT32_MAX) >= options.vocabulary)
      return Invalid("model.config.decoder_start_token_id must be one of the model's tokens");
    return std::make_unique<Translations>(std::move(examples), *codec.decoder_start);
  }
  if (!codec.mask)
    return Invalid(
        "the tokenizer has no mask token, such as [MASK]; set data.tokenizer to one that has");
  if (*codec.mask >= options.vocabulary)
    return Invalid("the mask token's id is {}, but the model has only {} tokens", *codec.mask,
                   options.vocabulary);
  return std::make_unique<MaskedTokens>(
      std::move(examples), *codec.mask,
      std::min<int64_t>(options.vocabulary, codec.tokenizer.size()),
      options.token_types > 1 ? 1 : 0);
}

std::unique_ptr<Dataset> PackSamples(std::unique_ptr<Dataset> dataset, const Examples& examples,
                                     int64_t max_tokens) {
  std::vector<int64_t> starts = {0};
  for (int64_t at = 0, held = 0; at < examples.size(); ++at) {
    const int64_t tokens = examples.SizeOf(at).tokens;
    if (held > 0 && held + tokens > max_tokens) starts.push_back(at);
    held = (starts.back() == at ? 0 : held) + tokens;
  }
  starts.push_back(examples.size());
  return std::make_unique<Packs>(std::move(dataset), std::move(starts));
}

int64_t MeanTokens(const Examples& examples) {
  const int64_t count = std::min<int64_t>(examples.size(), 1024);
  int64_t tokens = 0;
  for (int64_t i = 0; i < count; ++i)
    tokens += examples.SizeOf(Share(examples.size(), count, i).begin).tokens;
  return CeilDiv(tokens, count);
}

}  // namespace halfstep
