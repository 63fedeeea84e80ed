#include "worker/engine/workload.h"

#include "common/spec/spec.h"
#include "worker/data/cache_folder.h"
#include "worker/data/objectives.h"
#include "worker/engine/special_tokens.h"

namespace halfstep {
namespace {

constexpr int64_t kLongestDefaultSequence = 1024;
constexpr int64_t kMaxTokensPerPass = 1 << 24;  // Up to here a float counts hits exactly.
constexpr int64_t kMaxParameters = 200'000'000'000;

StatusOr<int32_t> ChooseSequenceLength(const v1::JobSpec& spec, const Model& model) {
  const int32_t length =
      spec.data().has_sequence_length()
          ? spec.data().sequence_length()
          : static_cast<int32_t>(std::min(model.positions, kLongestDefaultSequence));
  if (length > model.positions) {
    return Invalid(
        "data.sequence_length is {}, but the model has {} positions; lower it or set "
        "model.config.{}",
        length, model.positions, model.positions_key);
  }
  if (const int64_t micro_size = spec.batch().micro_size();
      micro_size * length > kMaxTokensPerPass) {
    return Invalid("batch.micro_size is {}, which puts over {} tokens in one pass; lower it",
                   micro_size, kMaxTokensPerPass);
  }
  return length;
}

CorpusFiles FilesOf(const char* key, const auto& patterns, const auto& translations) {
  return {key, {patterns.begin(), patterns.end()}, {translations.begin(), translations.end()}};
}

// Returns what was met in the training data.
StatusOr<Tally> OpenData(const v1::JobSpec& spec, DataOptions options, Workload& workload) {
  const v1::DataSpec& data = spec.data();
  const bool translates = options.objective == Objective::kTranslation;
  options.keeps_references = translates && data.has_valid_fraction();
  // Enough for a batch of packs too.
  SharedExamples train =
      RandomExamples(options, int64_t{spec.batch().size()} * (spec.batch().has_tokens() ? 2 : 1));
  SharedExamples& valid = workload.valid_examples;
  const CorpusFiles train_files = FilesOf("data.train", data.train(), data.train_targets());
  CorpusFindings findings;
  if (!data.train().empty()) {
    HS_ASSIGN_OR_RETURN(train, OpenCorpus(options, train_files, findings));
  }
  Tally tally = findings.tally;
  if (data.has_valid_fraction()) {
    HS_ASSIGN_OR_RETURN(std::tie(train, valid), HoldOut(train, data.valid_fraction()));
  } else if (!data.valid().empty()) {
    // BLEU is of all the pairs, and against all of each reference.
    options.keeps_references = options.cuts_pairs = translates;
    const CorpusFiles files = FilesOf("data.valid", data.valid(), data.valid_targets());
    HS_ASSIGN_OR_RETURN(valid, OpenCorpus(options, files, findings));
    const std::optional<Path> shared = FindSharedFile(options.sandbox, train_files, files);
    if (shared || valid->fingerprint() == train->fingerprint())
      findings.notes.push_back(fmt::format(
          "data.train and data.valid both have {}, so validation scores text that the model has "
          "trained on",
          shared ? shared->string() : "the same text"));
  }
  workload.notes.insert(workload.notes.end(), findings.notes.begin(), findings.notes.end());

  // Two windows, or a pair of the longest sentences.
  const int64_t pack_tokens =
      2 * (options.sequence_length + (options.objective == Objective::kNextToken ? 1 : 0));
  for (const auto& [examples, dataset] :
       {std::pair(train, &workload.train), {valid, &workload.valid}}) {
    if (examples == nullptr) continue;
    HS_ASSIGN_OR_RETURN(*dataset, ApplyObjective(options, examples));
    if (spec.batch().has_tokens())
      *dataset = PackSamples(std::move(*dataset), *examples, pack_tokens);
  }
  workload.sample_tokens = spec.batch().has_tokens() ? pack_tokens
                           : train->uniform()        ? 0
                                                     : MeanTokens(*train);
  return tally;
}

// What follows for the export and the frozen weights from the tokens in the training data.
Status HeedTokens(const v1::JobSpec& spec, const Tally& tally, Workload& workload) {
  workload.data_rules_matter = tally.chats > 0 || tally.reread > 0;
  if (workload.codec == nullptr) return OkStatus();
  workload.data_rules_matter |= workload.codec->amended;
  const Model& model = *workload.model;
  if (model.objective != Objective::kNextToken) return OkStatus();
  HS_RETURN_IF_ERROR(DescribeStops(model, *workload.codec, tally.chats > 0 || spec.sample().chat(),
                                   workload.files));
  HS_ASSIGN_OR_RETURN(
      const std::optional<std::string> untrained,
      FindUntrainedTokens(model, workload.weights, workload.codec->tokenizer, tally.added_tokens));
  if (untrained) workload.notes.push_back(*untrained);
  return OkStatus();
}

// Under `task: auto`, a field that the model's own task would leave out may call for another task.
Status CheckTaskIsClear(const v1::JobSpec& spec, const Model& model, const Tally& tally) {
  if (spec.task() != "auto" || spec.data().has_target_field()) return OkStatus();
  for (const std::string& field : tally.unused_fields) {
    const std::string name = Lowercase(field);
    const bool is_label = name == "label" || name == "labels";
    if (is_label && model.objective == Objective::kMaskedToken)
      return AsUnsupported(Invalid(
          "data.train has `{}`, so the task is classification, unless it is set to masked_lm",
          field));
    if (model.objective == Objective::kNextToken && (name == "label" || name == "rejected"))
      return Invalid(
          "data.train has `{}`, so the task could be {} or causal_lm; set `task` to one of them",
          field, is_label ? "classification" : "preference");
  }
  return OkStatus();
}

}  // namespace

Status CheckSettingsFit(const v1::JobSpec& spec, const Model& model) {
  const v1::ValidateSpec& validate = spec.validate();
  const char* key = validate.has_beam_size()        ? "beam_size"
                    : validate.has_length_penalty() ? "length_penalty"
                    : validate.metric() == "bleu"   ? "metric: bleu"
                                                    : nullptr;
  if (key == nullptr || model.objective == Objective::kTranslation) return OkStatus();
  return Invalid("validate.{} is for translation, which this model does not do; remove it", key);
}

StatusOr<Workload> Workload::Open(const v1::JobSpec& spec, const Options& options) {
  Workload workload;
  HS_ASSIGN_OR_RETURN(
      ModelSource source,
      ModelSource::Open(spec, {options.sandbox, options.checkpoint, options.model_rules},
                        workload.notes));
  workload.model = std::move(source.model);
  workload.weights = std::move(source.weights);
  workload.files = std::move(source.files);
  workload.commit = source.commit;
  workload.codec = source.codec.value_or(nullptr);
  const Model& model = *workload.model;
  // Even to list the parts of one would take more memory than a machine has.
  if (const int64_t count = model.CountParameters(/*frozen=*/false); count >= kMaxParameters)
    return Error(
        StatusCode::kResourceExhausted,
        "a model of {} trained parameters does not fit: the limit is {}; make model.config smaller",
        count, kMaxParameters);
  HS_RETURN_IF_ERROR(CheckSettingsFit(spec, model));
  HS_ASSIGN_OR_RETURN(workload.sequence_length, ChooseSequenceLength(spec, model));
  if (spec.has_sample() || model.objective == Objective::kTranslation)
    HS_RETURN_IF_ERROR(source.codec.status());
  if (spec.has_sample()) {
    StatusOr<Prompts> prompts = Prompts::Prepare(spec.sample(), spec, model, *workload.codec);
    HS_RETURN_IF_ERROR(Annotate(prompts.status(), "sample"));
    workload.prompts = *std::move(prompts);
  }
  if (model.objective == Objective::kTranslation) {
    HS_ASSIGN_OR_RETURN(workload.beams, BeamOptionsFor(spec, model, *workload.codec));
  }
  HS_ASSIGN_OR_RETURN(workload.tally, OpenData(spec,
                                               {.sandbox = options.sandbox,
                                                .codec = source.codec,
                                                .objective = model.objective,
                                                .sequence_length = workload.sequence_length,
                                                .vocabulary = model.vocabulary,
                                                .token_types = model.token_types,
                                                .format = spec.data().format(),
                                                .text_field = spec.data().text_field(),
                                                .target_field = spec.data().target_field(),
                                                .cache = TokenCacheFolder(options.sandbox),
                                                .progress = options.progress},
                                               workload));
  if (options.model_rules >= 2) HS_RETURN_IF_ERROR(CheckTaskIsClear(spec, model, workload.tally));
  HS_RETURN_IF_ERROR(HeedTokens(spec, workload.tally, workload));
  return workload;
}

Status Workload::Allocate(Device& device, const v1::JobSpec& spec, const ParallelRank& parallel) {
  HS_RETURN_IF_ERROR(
      Annotate(device.backend().AllowTf32(spec.precision().tf32()), "precision.tf32"));
  HS_ASSIGN_OR_RETURN(store, ParameterStore::Create(device, *model, spec, weights, parallel));
  trainer = std::make_unique<Trainer>(device, *model, *store, spec);
  return Annotate(device.status(), "no room for what precision.reduce and reduce_check need");
}

int64_t Workload::SamplesPerPass(const v1::JobSpec& spec, int64_t tokens_per_pass) const {
  // An exact sum is of micro-batches' gradients, so their size must not depend on the device.
  constexpr int64_t kExactTokensPerPass = 2048;
  const int64_t length =
      spec.data().has_sequence_length() ? spec.data().sequence_length() : sequence_length;
  return (SumsExactly(spec) ? kExactTokensPerPass : tokens_per_pass) /
         (sample_tokens > 0 ? sample_tokens : length);
}

void Workload::FitSpec(int64_t workers, int64_t tokens_per_pass, v1::JobSpec& spec) const {
  if (!spec.data().has_sequence_length()) spec.mutable_data()->set_sequence_length(sequence_length);
  FinishSpec(workers, SamplesPerPass(spec, tokens_per_pass), spec);
}

}  // namespace halfstep
