#include "worker/engine/model_source.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <utility>

#include "common/spec/changes.h"
#include "common/spec/engines.h"
#include "common/spec/inputs.h"
#include "common/spec/json.h"
#include "common/storage/folder.h"
#include "worker/engine/models/architectures.h"
#include "worker/engine/parameters/frozen_weights.h"
#include "worker/engine/pretrained_config.h"

namespace halfstep {
namespace {

Status AboutKey(const char* key, const Status& status) {
  return status.ok() ? status : InvalidFor(status, "{}: {}", key, Message(status));
}

// So that `transformers` takes a tokenizer.json that came alone as it is, and generation ends where
// ours does.
void DescribeTokenizer(const text::Codec& codec, Model& model, SmallFiles& files) {
  nlohmann::json config = nlohmann::json::parse(model.config_json);
  nlohmann::json settings = {{"tokenizer_class", "PreTrainedTokenizerFast"}};
  if (codec.end && model.objective != Objective::kMaskedToken) config["eos_token_id"] = *codec.end;
  for (const auto& [key, id] : {std::pair("eos_token", codec.end), {"mask_token", codec.mask}}) {
    if (id && codec.tokenizer.IsSpecial(*id))
      settings[key] =
          std::string(absl::StripAsciiWhitespace(std::string(codec.tokenizer.PieceOf(*id))));
  }
  model.config_json = config.dump();
  files.try_emplace("tokenizer_config.json", settings.dump(2) + "\n");
}

// Makes a ModelSource, one step after another.
class SourceReader {
 public:
  SourceReader(const v1::JobSpec& spec, const Sandbox& sandbox, int32_t rules,
               std::vector<std::string>& notes)
      : spec_(spec),
        sandbox_(sandbox),
        checks_(rules >= 1),
        notes_(notes),
        overrides_(ConfigJson(ToJson(spec.model().config()))),
        config_(overrides_),
        options_(OptionsOf(spec.model())),
        source_{.weights = WeightSource(spec.seed())} {}

  StatusOr<ModelSource> Read() {
    if (const std::optional<std::string> setting = FindSettingBeyond(kNativeEngine, spec_))
      return AsUnsupported(Invalid("the native engine does not have {}", *setting));
    if (spec_.model().has_adapter()) HS_RETURN_IF_ERROR(AboutKey("model.adapter", OpenAdapter()));
    HS_RETURN_IF_ERROR(spec_.model().has_pretrained() ? OpenPretrained() : BuildAndCheck());
    HS_ASSIGN_OR_RETURN(const std::shared_ptr<text::Codec> codec, ReadCodec());
    if (tensors_) {
      if (checks_ && codec) HS_RETURN_IF_ERROR(MakeRoomForAddedTokens(codec->tokenizer));
      HS_RETURN_IF_ERROR(AboutKey("model.pretrained", UseWeights()));
    }
    if (adapter_)
      HS_RETURN_IF_ERROR(
          AboutKey("model.adapter", UseAdapter(*std::exchange(adapter_, std::nullopt))));
    if (codec && names_tokenizer()) DescribeTokenizer(*codec, *source_.model, source_.files);
    return std::move(source_);
  }

 private:
  bool names_tokenizer() const {
    return !spec_.data().tokenizer().empty() && spec_.data().tokenizer() != kByteTokenizer;
  }

  Status OpenAdapter() {
    HS_ASSIGN_OR_RETURN(const ModelFolder folder,
                        ModelFolder::Find(spec_.model().adapter(), sandbox_));
    HS_ASSIGN_OR_RETURN(PeftAdapter adapter, PeftAdapter::Read(folder));
    if (folder.Has(kConfigChangesFile)) {
      HS_ASSIGN_OR_RETURN(const nlohmann::json changes, folder.ReadJson(kConfigChangesFile));
      if (changes.value("config", nlohmann::json()) != nlohmann::json(overrides_))
        return AsUnsupported(
            Invalid("it has {}, which model.config does not repeat", kConfigChangesFile));
    }
    if (folder.Has("tokenizer_config.json") || folder.Has("tokenizer.json"))
      adapter_tokenizer_.emplace(folder);
    options_.lora = adapter.lora;
    std::ranges::copy(adapter.whole_parameters, std::back_inserter(options_.trainable));
    adapter_ = std::move(adapter);
    return OkStatus();
  }

  Status UseAdapter(PeftAdapter adapter) {
    // No key of the job has the adapter's scale, so this is what keeps it the same.
    source_.model->config_fingerprint += fmt::format(":{}", adapter.lora.alpha);
    return source_.weights.UseAdapter(*source_.model, std::move(adapter));
  }

  Status Build() {
    StatusOr<std::unique_ptr<Model>> model = BuildModel(config_, options_);
    if (model.ok()) source_.model.swap(*model);
    if (model.ok() || !spec_.model().has_pretrained()) return model.status();
    const std::string why = Message(model.status());
    const bool is_unknown_key = why.find("is not a key of this model") != std::string::npos;
    const Status failure =
        InvalidFor(model.status(), "{}{}", why,
                   is_unknown_key ? " (if the key is in config.json and does not change the maths, "
                                    "set it to null in model.config)"
                                  : "");
    // What a folder has came from `transformers`. What the job adds may be a mistake.
    const bool blames_job = !adapter_ && BuildModel(folder_config_).ok();
    return blames_job ? failure : AsUnsupported(failure);
  }

  Status BuildAndCheck() {
    HS_RETURN_IF_ERROR(Build());
    if (const char* task = TaskOf(source_.model->objective);
        spec_.task() != "auto" && spec_.task() != task)
      return AsUnsupported(Invalid("task is {}, but the native engine trains this model for {}",
                                   spec_.task(), task));
    return checks_ ? CheckArchitecture(config_, *source_.model) : OkStatus();
  }

  Status OpenPretrained() {
    const v1::ModelSpec& model = spec_.model();
    const StatusOr<ModelFolder> folder = ModelFolder::Find(
        model.pretrained(), sandbox_, model.has_commit() ? model.commit() : model.revision());
    HS_RETURN_IF_ERROR(AboutKey("model.pretrained", folder.status()));
    source_.commit = folder->commit();
    if (model.has_revision() && source_.commit.empty())
      return Invalid(
          "model.revision is for a model on the hub, but model.pretrained is a folder; remove it");
    const StatusOr<ConfigJson> config = folder->ReadConfig();
    HS_RETURN_IF_ERROR(AboutKey("model.pretrained", config.status()));
    folder_config_ = WithoutIgnoredKeys(*config);
    config_ = checks_ ? OverrideConfig(folder_config_, overrides_) : *config;
    // A job that began under rules 0 was trained with each override replacing its key whole.
    for (const auto& [key, value] : overrides_.items()) {
      if (!checks_) value.is_null() ? void(config_.erase(key)) : void(config_[key] = value);
    }
    HS_RETURN_IF_ERROR(BuildAndCheck());
    return AboutKey("model.pretrained", ReadFiles(*folder));
  }

  Status ReadFiles(const ModelFolder& folder) {
    HS_ASSIGN_OR_RETURN(tensors_, folder.OpenWeights());
    HS_RETURN_IF_ERROR(folder.ReadGenerationConfig(source_.files));
    HS_RETURN_IF_ERROR(OverrideGeneration());
    if (spec_.data().tokenizer().empty())
      HS_RETURN_IF_ERROR(adapter_tokenizer_.value_or(folder).ReadTokenizerFiles(source_.files));
    if (!checks_) return OkStatus();
    HS_RETURN_IF_ERROR(CheckFolderFits(folder, *tensors_, source_.files, overrides_,
                                       adapter_.has_value(), *source_.model));
    return KeepOwnHead(*tensors_);
  }

  // `transformers` generates by that file, and not by the config's keys of the same names.
  Status OverrideGeneration() {
    HS_ASSIGN_OR_RETURN(const ConfigJson before,
                        text::ReadCompanion(source_.files, kGenerationConfigFile));
    ConfigJson after = before;
    for (const auto& [key, value] : overrides_.items()) {
      if (!before.empty() && (key.ends_with("_token_id") || before.contains(key)))
        after[key] = value;
    }
    if (after != before) source_.files[kGenerationConfigFile] = after.dump(2) + "\n";
    return OkStatus();
  }

  // `transformers` ties two weights only if a folder's values for them are equal.
  Status KeepOwnHead(const StoredTensors& tensors) {
    if (overrides_.value("tie_word_embeddings", ConfigJson()) == true) return OkStatus();
    HS_ASSIGN_OR_RETURN(const std::string name, WeightSource::FindUntied(*source_.model, tensors));
    if (name.empty()) return OkStatus();
    config_["tie_word_embeddings"] = false;
    if (!Build().ok())
      return AsUnsupported(
          Invalid("its {} differs from the weight that this kind of model ties it to, which is not "
                  "supported; to leave it out, set model.config.tie_word_embeddings to true",
                  name));
    notes_.push_back(fmt::format(
        "model.pretrained has a {} of its own, so that is not tied, whatever its config says",
        name));
    return OkStatus();
  }

  // Null if the model has no tokenizer that can be used. That matters only to a job that needs one.
  StatusOr<std::shared_ptr<text::Codec>> ReadCodec() {
    const std::string& tokenizer = spec_.data().tokenizer();
    SmallFiles& files = source_.files;
    if (names_tokenizer())
      HS_RETURN_IF_ERROR(
          AboutKey("data.tokenizer", ReadTokenizerFiles(tokenizer, sandbox_, files)));
    // A model of bytes is exported with no tokenizer.
    if (tokenizer.empty() && !files.contains("tokenizer.json") &&
        (source_.model->vocabulary > 256 || files.contains("tokenizer_config.json"))) {
      source_.codec =
          Invalid("model.pretrained has no tokenizer.json; set data.tokenizer to one, or to bytes");
      const auto is_there = [&](const char* name) { return files.contains(name); };
      if (std::ranges::any_of(kTokenizerFiles, is_there))
        source_.codec = AsUnsupported(source_.codec.status());
      return nullptr;
    }
    StatusOr<text::Codec> made =
        text::Codec::Create(files, ConfigJson::parse(source_.model->config_json));
    if (names_tokenizer())
      HS_RETURN_IF_ERROR(AboutKey("data.tokenizer", AsUnsupported(made.status())));
    if (!made.ok()) {
      source_.codec = AboutKey("model.pretrained", AsUnsupported(made.status()));
      return nullptr;
    }
    auto codec = std::make_shared<text::Codec>(*std::move(made));
    // The pretrained folder's ids are those of its own tokenizer, and may be words in this one.
    if (names_tokenizer())
      std::erase_if(codec->stops, [&](int32_t id) {
        return id != codec->end && !codec->tokenizer.IsSpecial(id);
      });
    source_.codec = codec;
    return codec;
  }

  // Other tokens beyond the embedding would mean that the tokenizer is not this model's.
  Status MakeRoomForAddedTokens(const text::Tokenizer& tokenizer) {
    const int64_t vocabulary = source_.model->vocabulary;
    if (tokenizer.size() <= vocabulary || overrides_.contains("vocab_size")) return OkStatus();
    for (auto id = static_cast<int32_t>(vocabulary); id < tokenizer.size(); ++id) {
      if (!tokenizer.IsAdded(id)) return OkStatus();
    }
    grows_ = true;
    config_["vocab_size"] = tokenizer.size();
    return Build();
  }

  Status UseWeights() {
    WeightSource& weights = source_.weights;
    HS_RETURN_IF_ERROR(weights.UsePretrained(*source_.model, *std::exchange(tensors_, std::nullopt),
                                             grows_ || overrides_.contains("vocab_size"), notes_));
    if (const std::optional<int64_t> first = weights.first_new_token())
      notes_.push_back(
          fmt::format("the vocabulary grows from {} to {} tokens; each new one starts at the mean "
                      "of the others",
                      *first, source_.model->vocabulary));
    return OkStatus();
  }

  const v1::JobSpec& spec_;
  const Sandbox& sandbox_;
  const bool
      checks_;  // Otherwise the job began under rules 0, which took any folder for a stock one.
  std::vector<std::string>& notes_;
  const ConfigJson overrides_;
  ConfigJson config_;
  ConfigJson folder_config_;  // Without the job's overrides.
  ModelOptions options_;
  std::optional<PeftAdapter> adapter_;
  std::optional<ModelFolder> adapter_tokenizer_;  // The adapter's folder, if it has a tokenizer.
  ModelSource source_;
  std::optional<StoredTensors> tensors_;
  bool grows_ = false;
};

// A checkpoint holds neither the config nor the frozen weights, only their fingerprints.
Status CheckIsModelOf(const store::v1::TrainingState& state, const ModelSource& source) {
  if (!state.config_fingerprint().empty() &&
      state.config_fingerprint() != source.model->config_fingerprint)
    return Invalid(
        "the config.json of model.pretrained describes another model than the checkpoint was "
        "trained with; put the first one back");
  if (state.frozen_fingerprint().empty()) return OkStatus();
  HS_ASSIGN_OR_RETURN(const uint64_t frozen, ReadFrozenFingerprint(*source.model, source.weights));
  if (state.frozen_fingerprint() == fmt::format("{:016x}", frozen)) return OkStatus();
  return Invalid(
      "model.pretrained does not have the frozen weights that the checkpoint was trained with; put "
      "them back");
}

}  // namespace

ModelOptions OptionsOf(const v1::ModelSpec& model) {
  const v1::LoraSpec& lora = model.lora();
  std::vector<std::string> targets(lora.targets().begin(), lora.targets().end());
  std::ranges::replace(targets, std::string(kAllLinear), std::string("*"));
  return {.layers = {model.layers().begin(), model.layers().end()},
          .trainable = {model.trainable().begin(), model.trainable().end()},
          .lora = {lora.rank(), lora.alpha(), std::move(targets)}};
}

StatusOr<ModelSource> ModelSource::Open(const v1::JobSpec& spec, const Options& options,
                                        std::vector<std::string>& notes) {
  if (options.checkpoint.empty())
    return SourceReader(spec, options.sandbox, options.rules, notes).Read();
  constexpr const char* kFlag = "--checkpoint takes one of the job's checkpoints/step-N folders";
  HS_ASSIGN_OR_RETURN(const Path folder, options.sandbox.LocateFolder(options.checkpoint));
  const StatusOr<store::v1::Manifest> manifest = ReadManifest(folder);
  HS_RETURN_IF_ERROR(AboutKey(kFlag, manifest.status()));
  if (manifest->has_engine())
    return AsUnsupported(Invalid("the {} engine wrote this checkpoint", manifest->engine()));
  v1::JobSpec pinned = spec;
  if (!spec.model().has_commit() && manifest->spec().model().has_commit())
    pinned.mutable_model()->set_commit(manifest->spec().model().commit());
  for (const FieldChange& change : ListChanges(manifest->spec(), spec)) {
    if (change.needs == ChangeNeeds::kNewModel)
      return Invalid("{}: this one is of another model ({})", kFlag, change.Text());
  }
  HS_ASSIGN_OR_RETURN(
      ModelSource source,
      SourceReader(pinned, options.sandbox, manifest->state().model_rules(), notes).Read());
  HS_RETURN_IF_ERROR(
      AboutKey(kFlag, source.weights.UseCheckpoints(*source.model, std::span(&folder, 1))));
  HS_RETURN_IF_ERROR(CheckIsModelOf(manifest->state(), source));
  return source;
}

}  // namespace halfstep
