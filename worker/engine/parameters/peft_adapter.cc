#include "worker/engine/parameters/peft_adapter.h"

#include <absl/strings/str_replace.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>

#include "common/text.h"

namespace halfstep {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kNamePrefix = "base_model.model.";
constexpr std::string_view kDownSuffix = ".lora_A.weight";

std::string ModuleOf(const Parameter& parameter) {
  return parameter.name.substr(0, parameter.name.rfind('.'));
}

Status CheckIsPlainLora(const Json& config) {
  for (const auto& [key, value] : config.items()) {
    const bool is_variant = key.starts_with("use_") || key.ends_with("_pattern") ||
                            key.starts_with("alora_") || key == "layer_replication" ||
                            (key.ends_with("_config") && key != "megatron_config");
    // Other ways to start an adapter, such as PiSSA, change the base model too.
    const bool is_plain = key == "peft_type" ? value == "LORA"
                          : key == "init_lora_weights"
                              ? value.is_boolean() || value == "gaussian"
                              : !is_variant || value.empty() || value == false;
    if (!is_plain)
      return AsUnsupported(
          Invalid("its {} is {}, which is not plain LoRA", key, Abridge(value.dump(), 60)));
  }
  const Json rank = config.value("r", Json());
  const Json alpha = config.value("lora_alpha", Json());
  if (rank.is_number_integer() && rank >= 1 && rank <= 4096 && alpha.is_number() && alpha > 0)
    return OkStatus();
  return Invalid("its {} needs an `r` from 1 to 4096 and a `lora_alpha`", kAdapterConfigFile);
}

}  // namespace

StatusOr<PeftAdapter> PeftAdapter::Read(const ModelFolder& folder) {
  HS_ASSIGN_OR_RETURN(const Json config, folder.ReadJson(kAdapterConfigFile));
  HS_RETURN_IF_ERROR(CheckIsPlainLora(config));
  PeftAdapter adapter{.lora = {config["r"], config["lora_alpha"], {}},
                      .copies_modules = !config.value("modules_to_save", Json()).empty()};
  HS_ASSIGN_OR_RETURN(adapter.tensors, folder.OpenAdapterWeights());
  for (const std::string& stored : adapter.tensors.Names()) {
    const std::string name =
        absl::StrReplaceAll(stored.substr(stored.starts_with(kNamePrefix) ? kNamePrefix.size() : 0),
                            {{".base_layer.", "."}});
    adapter.stored_names[name] = stored;
    if (name.ends_with(kDownSuffix)) {
      adapter.lora.targets.push_back(name.substr(0, name.size() - kDownSuffix.size()));
    } else if (!name.ends_with(".lora_B.weight")) {
      adapter.whole_parameters.push_back(name);
    }
  }
  if (adapter.lora.targets.empty()) return AsUnsupported(Invalid("it adapts no linear layer"));
  return adapter;
}

std::string PeftNameOf(const Model& model, const Parameter& parameter) {
  const std::string module = ModuleOf(parameter);
  const bool is_wrapped = std::ranges::any_of(
      model.adapters, [&](const auto& entry) { return ModuleOf(*entry.first) == module; });
  return fmt::format("{}{}{}{}", kNamePrefix, module, is_wrapped ? ".base_layer" : "",
                     parameter.name.substr(module.size()));
}

std::string PeftConfigOf(const Model& model, const std::string& base, const std::string& commit) {
  std::set<std::string> layers;
  for (const auto& [weight, adapter] : model.adapters) layers.insert(ModuleOf(*weight));
  const Json task = model.objective == Objective::kNextToken     ? Json("CAUSAL_LM")
                    : model.objective == Objective::kTranslation ? Json("SEQ_2_SEQ_LM")
                                                                 : Json();
  return Json{{"peft_type", "LORA"},
              {"task_type", task},
              {"base_model_name_or_path", base},
              {"revision", commit.empty() ? Json() : Json(commit)},
              {"r", model.lora.rank},
              {"lora_alpha", model.lora.alpha},
              {"lora_dropout", 0.0},
              {"bias", "none"},
              {"fan_in_fan_out", model.adapters.begin()->second.transposed},
              {"inference_mode", true},
              {"target_modules", layers}}
             .dump(2) +
         "\n";
}

}  // namespace halfstep
