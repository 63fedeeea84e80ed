#include "worker/engine/models/architectures.h"

#include <algorithm>
#include <map>
#include <set>

#include "common/text.h"
#include "worker/engine/models/config_reader.h"
#include "worker/engine/nn/layers.h"

namespace halfstep {
namespace {

StatusOr<std::unique_ptr<Model>> BuildArchitecture(const nlohmann::json& config,
                                                   const LoraOptions& lora) {
  const std::map<std::string, Status (*)(ConfigReader&, Model&)> builders = {
      {"albert", &BuildAlbert},   {"bart", &BuildBart},       {"bert", &BuildBert},
      {"electra", &BuildElectra}, {"gpt2", &BuildGpt2},       {"gpt_neox", &BuildGptNeox},
      {"llama", &BuildLlama},     {"mistral", &BuildMistral}, {"qwen2", &BuildQwen2},
      {"qwen3", &BuildQwen3}};
  std::vector<std::string> types;
  types.reserve(builders.size());
  for (const auto& [type, build] : builders) types.push_back(type);

  ConfigReader reader(config);
  const std::string type = reader.Choice("model_type", "", types);
  HS_RETURN_IF_ERROR(reader.status());
  auto model = std::make_unique<Model>();
  model->lora = lora;
  HS_RETURN_IF_ERROR(builders.at(type)(reader, *model));
  model->config_fingerprint = reader.Fingerprint();
  return model;
}

StatusOr<std::unique_ptr<Model>> KeepLayers(const Model& whole, const ModelOptions& options) {
  nlohmann::json config = nlohmann::json::parse(whole.config_json);
  if (whole.layout.stacks.empty())
    return Invalid(
        "model.layers has no blocks to choose from, as all layers share one; set "
        "model.config.num_hidden_layers");
  for (const FileLayout::Stack& stack : whole.layout.stacks) {
    const int64_t count = config[stack.key];
    if (const int64_t last = std::ranges::max(options.layers); last >= count)
      return Invalid("model.layers has {}, but the model's {} is {}, and they count from 0", last,
                     stack.key, count);
    config[stack.key] = options.layers.size();
  }
  HS_ASSIGN_OR_RETURN(std::unique_ptr<Model> model, BuildArchitecture(config, options.lora));
  for (FileLayout::Stack& stack : model->layout.stacks) stack.stored = options.layers;
  return model;
}

Status CheckLoraTargets(const Model& model) {
  for (const std::string& target : model.lora.targets) {
    const auto is_named = [&](const auto& entry) {
      const std::string& weight = entry.first->name;
      return nn::IsLoraTarget(target, weight.substr(0, weight.rfind('.')));
    };
    if (std::ranges::any_of(model.adapters, is_named)) continue;
    std::set<std::string> names;
    for (const Parameter* parameter : model.segments()[1].parameters) {
      const std::string layer = parameter->name.substr(0, parameter->name.rfind('.'));
      if (parameter->is_matrix() && layer.find(".lora_") == std::string::npos)
        names.insert(layer.substr(layer.rfind('.') + 1));
    }
    return Invalid("model.lora.targets has \"{}\", which names no linear layer; {}", target,
                   Suggest(target, std::vector(names.begin(), names.end())));
  }
  return OkStatus();
}

Status Freeze(const std::vector<std::string>& trainable, Model& model) {
  if (trainable.empty() && model.adapters.empty()) return OkStatus();
  const std::vector<Parameter*> parameters = model.parameters();
  for (const std::string& glob : trainable) {
    const auto matches = [&](const Parameter* parameter) {
      return !parameter->frozen && MatchesGlob(glob, parameter->name);
    };
    if (std::ranges::any_of(parameters, matches)) continue;
    return Invalid("model.trainable has \"{}\", which matches no parameter; names are like {}",
                   glob, model.segments()[1].parameters.back()->name);
  }
  for (Parameter* parameter : parameters)
    parameter->frozen |= !MatchesAny(trainable, parameter->name);
  for (const auto& [weight, adapter] : model.adapters)
    adapter.lora_a->frozen = adapter.lora_b->frozen = false;
  return OkStatus();
}

}  // namespace

StatusOr<std::unique_ptr<Model>> BuildModel(const nlohmann::json& config,
                                            const ModelOptions& options) {
  HS_ASSIGN_OR_RETURN(std::unique_ptr<Model> model, BuildArchitecture(config, options.lora));
  if (!options.layers.empty()) {
    HS_ASSIGN_OR_RETURN(model, KeepLayers(*model, options));
  }
  HS_RETURN_IF_ERROR(CheckLoraTargets(*model));
  HS_RETURN_IF_ERROR(Freeze(options.trainable, *model));
  return model;
}

}  // namespace halfstep
