#include "worker/runtime/model_source.h"

#include <absl/strings/ascii.h>

#include "common/job/changes.h"
#include "common/job/folder.h"
#include "common/job/inputs.h"
#include "common/job/json.h"
#include "worker/models/architectures.h"

namespace halfstep {
namespace {

Status AboutKey(const char* key, const Status& status) {
  return status.ok() ? status : Invalid("{}: {}", key, Message(status));
}

StatusOr<std::unique_ptr<Model>> BuildFrom(const ModelFolder& folder, const v1::ModelSpec& spec) {
  StatusOr<nlohmann::json> config = folder.ReadConfig();
  HS_RETURN_IF_ERROR(AboutKey("model.pretrained", config.status()));
  const nlohmann::json overrides(ToJson(spec.config()));
  for (const auto& [key, value] : overrides.items())
    value.is_null() ? void(config->erase(key)) : void((*config)[key] = value);
  StatusOr<std::unique_ptr<Model>> model = BuildModel(*config, OptionsOf(spec));
  if (Message(model.status()).find("is not a key of this model") == std::string::npos) return model;
  return Invalid(
      "{} (if the key is in config.json and does not change the maths, set it to null in "
      "model.config)",
      Message(model.status()));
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

}  // namespace

ModelOptions OptionsOf(const v1::ModelSpec& model) {
  const v1::LoraSpec& lora = model.lora();
  return {.layers = {model.layers().begin(), model.layers().end()},
          .trainable = {model.trainable().begin(), model.trainable().end()},
          .lora = {lora.rank(), lora.alpha(), {lora.targets().begin(), lora.targets().end()}}};
}

StatusOr<ModelSource> ModelSource::Open(const v1::JobSpec& spec, const Sandbox& sandbox,
                                        std::vector<std::string>& notes) {
  ModelSource source{.weights = WeightSource(spec.seed())};
  const std::string& tokenizer = spec.data().tokenizer();
  if (spec.model().has_pretrained()) {
    const StatusOr<ModelFolder> folder = ModelFolder::Find(spec.model().pretrained(), sandbox);
    HS_RETURN_IF_ERROR(AboutKey("model.pretrained", folder.status()));
    HS_ASSIGN_OR_RETURN(source.model, BuildFrom(*folder, spec.model()));
    StatusOr<StoredTensors> tensors = folder->OpenWeights();
    Status status = tensors.ok()
                        ? source.weights.UsePretrained(*source.model, *std::move(tensors), notes)
                        : tensors.status();
    status.Update(folder->ReadGenerationConfig(source.files));
    if (tokenizer.empty()) status.Update(folder->ReadTokenizerFiles(source.files));
    HS_RETURN_IF_ERROR(AboutKey("model.pretrained", status));
  } else {
    HS_ASSIGN_OR_RETURN(source.model, BuildModel(nlohmann::json(ToJson(spec.model().config())),
                                                 OptionsOf(spec.model())));
  }
  const bool names_file = !tokenizer.empty() && tokenizer != kByteTokenizer;
  if (names_file)
    HS_RETURN_IF_ERROR(
        AboutKey("data.tokenizer", ReadTokenizerFiles(tokenizer, sandbox, source.files)));

  // A model of bytes is exported with no tokenizer.
  if (tokenizer.empty() && !source.files.contains("tokenizer.json") &&
      (source.model->vocabulary > 256 || source.files.contains("tokenizer_config.json"))) {
    source.codec =
        Invalid("model.pretrained has no tokenizer.json; set data.tokenizer to one, or to bytes");
    return source;
  }
  StatusOr<text::Codec> codec =
      text::Codec::Create(source.files, nlohmann::json::parse(source.model->config_json));
  if (names_file) HS_RETURN_IF_ERROR(AboutKey("data.tokenizer", codec.status()));
  if (names_file) DescribeTokenizer(*codec, *source.model, source.files);
  if (codec.ok()) {
    source.codec = std::make_shared<const text::Codec>(*std::move(codec));
  } else {
    source.codec = AboutKey("model.pretrained", codec.status());
  }
  return source;
}

Status ModelSource::UseCheckpoint(const v1::JobSpec& spec, const Sandbox& sandbox,
                                  const Path& checkpoint) {
  HS_ASSIGN_OR_RETURN(const Path folder, sandbox.LocateFolder(checkpoint));
  const Status status = [&] {
    HS_ASSIGN_OR_RETURN(const v1::Manifest manifest, ReadManifest(folder));
    for (const std::string& change : ListChanges(manifest.spec(), spec)) {
      if (ChangesModel(change)) return Invalid("this one is of another model ({})", change);
    }
    return weights.UseCheckpoints(*model, std::span(&folder, 1));
  }();
  return AboutKey("--checkpoint takes one of the job's checkpoints/step-N folders", status);
}

}  // namespace halfstep
