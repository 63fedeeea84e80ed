#include "common/spec/engines.h"

#include "common/spec/section.h"
#include "common/spec/spec.h"

namespace halfstep {
namespace {

using Settings = std::vector<std::pair<std::string, bool>>;  // Each with whether the job has it.

Settings NativeOnlySettings(const v1::JobSpec& spec) {
  return {{"workers.shard_optimizer", spec.workers().shard_optimizer()},
          {"workers.pipeline_stages", StagesOf(spec) > 1},
          {"precision.recipe: fp16_lean", spec.precision().recipe() == "fp16_lean"}};
}

Settings TransformersOnlySettings(const v1::JobSpec& spec) {
  const v1::DataSpec& data = spec.data();
  const std::string& task = spec.task();
  return {{"task: " + task,
           task == "classification" || task == "preference" || task == "replaced_token_detection"},
          {"preference", spec.has_preference()},
          {"model.quantize", spec.model().has_quantize()},
          {"model.generator", spec.model().has_generator()},
          {"model.lora.dropout", spec.model().lora().dropout() > 0},
          {"data.format: " + data.format(), data.format() == "csv" || data.format() == "tsv"},
          {"data.weights", !data.weights().empty()},
          {"data.chat_template", data.has_chat_template()},
          {"data.messages_field", data.has_messages_field()},
          {"data.pair_field", data.has_pair_field()},
          {"data.rejected_field", data.has_rejected_field()},
          {"data.source_prefix", data.has_source_prefix()},
          {"validate.metric: f1", spec.validate().metric() == "f1"}};
}

}  // namespace

void ResolveEngine(v1::JobSpec& spec, Status& status) {
  Section top(&spec, "", status);
  top.Choice("engine", {"auto", kNativeEngine, kTransformersEngine});
  top.Choice("task", {"auto", "causal_lm", "masked_lm", "seq2seq", "classification", "preference",
                      "replaced_token_detection"});
  if (spec.has_preference())
    Section(spec.mutable_preference(), "preference.", status).Number("beta", 0.1, {0, 1e3, true});
}

std::optional<std::string> FindSettingBeyond(std::string_view engine, const v1::JobSpec& spec) {
  for (const auto& [setting, is_set] :
       engine == kNativeEngine ? TransformersOnlySettings(spec) : NativeOnlySettings(spec)) {
    if (is_set) return setting;
  }
  return std::nullopt;
}

Status CheckEngineHasSettings(const v1::JobSpec& spec) {
  if (spec.has_script()) return OkStatus();
  const std::optional<std::string> needs_native = FindSettingBeyond(kTransformersEngine, spec);
  const std::optional<std::string> needs_other = FindSettingBeyond(kNativeEngine, spec);
  if (needs_native && needs_other) {
    return Invalid("{} needs the native engine, and {} needs the transformers engine; remove one",
                   *needs_native, *needs_other);
  }
  if (const std::optional<std::string> lacked = FindSettingBeyond(spec.engine(), spec);
      lacked && spec.engine() != "auto")
    return Invalid("the {} engine does not have {}; remove that, or `engine`", spec.engine(),
                   *lacked);
  return OkStatus();
}

std::optional<EngineChoice> EngineByKeys(const v1::JobSpec& spec) {
  if (spec.engine() == kNativeEngine || spec.engine() == kTransformersEngine)
    return EngineChoice{spec.engine(), "the job asks for it"};
  for (const auto& [engine, other] :
       {std::pair(kTransformersEngine, kNativeEngine), {kNativeEngine, kTransformersEngine}}) {
    if (const std::optional<std::string> setting = FindSettingBeyond(other, spec))
      return EngineChoice{engine, fmt::format("only that engine has {}", *setting)};
  }
  return std::nullopt;
}

}  // namespace halfstep
