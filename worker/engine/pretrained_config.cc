#include "worker/engine/pretrained_config.h"

#include <algorithm>
#include <array>

#include "common/text.h"
#include "worker/tokenizer/tokenizer_settings.h"

namespace halfstep {
namespace {

// Keys that `transformers` takes for one.
constexpr std::array kRopeSynonyms = {std::pair("rope_theta", "rotary_emb_base"),
                                      std::pair("partial_rotary_factor", "rotary_pct")};

void Rename(ConfigJson& object, const char* from, const char* to) {
  if (!object.contains(from)) return;
  if (object.value(to, ConfigJson()).is_null()) object[to] = ConfigJson(object[from]);
  if (object[from].is_null() || object[to] == object[from]) object.erase(from);
}

// `transformers` 5 has all of RoPE's settings in `rope_parameters`. Version 4 has the base and the
// share at the top, and the rest in `rope_scaling`. This gives the second form. Two spellings that
// contradict each other both stay, for the model's reader to refuse.
void SpellRopeAsVersion4(ConfigJson& config) {
  Rename(config, "rope_parameters", "rope_scaling");
  if (!config.value("rope_scaling", ConfigJson()).is_object()) return;
  Rename(config["rope_scaling"], "type", "rope_type");
  for (const auto& [key, synonym] : kRopeSynonyms) {
    if (!config["rope_scaling"].contains(key)) continue;
    config[key] = ConfigJson(config["rope_scaling"][key]);
    config["rope_scaling"].erase(key);
  }
}

std::string ArchitectureOf(const Model& model) {
  return ConfigJson::parse(model.config_json)["architectures"][0];
}

// Whether a folder of the class `given` has nothing that the class `built` would leave out: it is
// that class, the bare model, or one that is pretrained with that head among others.
bool Serves(const std::string& given, const std::string& built) {
  const std::string family = built.substr(0, std::min(built.find("For"), built.find("LMHead")));
  // ELECTRA's class for pretraining is its discriminator, which has no head over the vocabulary.
  const std::array names = {built, family + "Model",
                            family == "Electra" ? built : family + "ForPreTraining"};
  return std::ranges::count(names, Lowercase(given), &Lowercase) > 0;
}

Status RefuseHead(const std::string& what, const Model& model) {
  return AsUnsupported(
      Invalid("{0}, but the native engine would train and export a {1}; to do that, and leave the "
              "other head out, "
              "set model.config.architectures to [{1}]",
              what, ArchitectureOf(model)));
}

}  // namespace

ConfigJson WithoutIgnoredKeys(ConfigJson config) {
  // At its top level, a GPT-NeoX config has RoPE's settings only under its own names.
  if (config.value("model_type", ConfigJson()) == "gpt_neox") {
    for (const auto& [usual, own] : kRopeSynonyms) config.erase(usual);
  }
  return config;
}

ConfigJson OverrideConfig(ConfigJson config, ConfigJson overrides) {
  if (overrides.empty()) return config;
  SpellRopeAsVersion4(config);
  SpellRopeAsVersion4(overrides);
  for (const auto& [one, other] : kRopeSynonyms) {
    if (overrides.contains(one)) config.erase(other);
    if (overrides.contains(other)) config.erase(one);
  }
  // One kind of scaling has no use for the settings of another.
  const ConfigJson::json_pointer kind("/rope_scaling/rope_type");
  if (overrides.contains(kind) && config.contains(kind) && overrides[kind] != config[kind])
    config.erase("rope_scaling");
  config.merge_patch(overrides);
  return config;
}

Status CheckArchitecture(const ConfigJson& config, const Model& model) {
  for (const ConfigJson& name : config.value("architectures", ConfigJson())) {
    if (name.is_string() && !Serves(name, ArchitectureOf(model)))
      return RefuseHead("the config describes a " + name.get<std::string>(), model);
  }
  if (config.value("auto_map", ConfigJson()).empty()) return OkStatus();
  return AsUnsupported(
      Invalid("the config's auto_map names code of the folder's own, which the native engine does "
              "not run; if the "
              "model is a stock {} all the same, set model.config.auto_map to null",
              ArchitectureOf(model)));
}

Status CheckFolderFits(const ModelFolder& folder, const StoredTensors& tensors,
                       const SmallFiles& files, const ConfigJson& overrides, bool has_adapter,
                       const Model& model) {
  if (folder.Has(kAdapterConfigFile) && !has_adapter)
    return Invalid(
        "it has PEFT adapters beside its weights, which would be left out; name the folder as "
        "model.adapter too, or move adapter_config.json away");
  const std::vector<std::string> heads = {"classifier.*", "score.*", "qa_outputs.*",
                                          "classification_head.*"};
  for (const std::string& name : tensors.Names()) {
    if (MatchesAny(heads, name) && !overrides.contains("architectures"))
      return RefuseHead(fmt::format("it has {}, of a head for another task", name), model);
  }
  HS_ASSIGN_OR_RETURN(const ConfigJson settings,
                      text::ReadCompanion(files, "tokenizer_config.json"));
  if (settings.value("auto_map", ConfigJson()).empty() || overrides.contains("auto_map"))
    return OkStatus();
  return AsUnsupported(Invalid(
      "its tokenizer_config.json has an auto_map that names code of the folder's own, which "
      "the native engine does not run; to use tokenizer.json as it is, set model.config.auto_map "
      "to null"));
}

}  // namespace halfstep
