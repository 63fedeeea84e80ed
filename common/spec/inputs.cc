#include "common/spec/inputs.h"

#include <absl/strings/str_split.h>

#include <algorithm>

#include "common/remote_names.h"
#include "common/spec/section.h"
#include "common/spec/spec.h"

namespace halfstep {
namespace {

constexpr int kMaxFiles = 10'000;
constexpr int kMaxBlocks = 1024;

auto PathLists(v1::DataSpec& data) {
  return std::array{std::pair("train", data.mutable_train()),
                    std::pair("valid", data.mutable_valid()),
                    std::pair("train_targets", data.mutable_train_targets()),
                    std::pair("valid_targets", data.mutable_valid_targets())};
}

// Whether data.chat_template is a file, and not a template's name or its own text.
bool IsTemplateFile(const std::string& value) {
  return Lowercase(value) != "chatml" && Lowercase(value) != "plain" &&
         value.find("{%") == std::string::npos && value.find("{{") == std::string::npos;
}

void ResolveRevision(const v1::ModelSpec& model, Section& section) {
  if ((model.has_revision() || model.has_commit()) && !IsHubName(model.pretrained()))
    section.Refuse("revision", "is for a model.pretrained that is a name on the hub; remove it");
  for (const std::string& part : std::vector<std::string>(absl::StrSplit(model.revision(), '/'))) {
    if (model.has_revision() && !IsHubName(part))
      section.Refuse("revision", "is \"{}\", which is no branch, tag or commit", model.revision());
  }
  if (model.has_commit() && !IsHubName(model.commit()))
    section.Refuse("commit", "is \"{}\", which is no commit", model.commit());
}

void ResolveAdapters(v1::ModelSpec& model, Status& status) {
  Section section(&model, "model.", status);
  if (model.has_quantize()) section.Choice("quantize", {"nf4", "fp4"});
  if (model.has_quantize() && !(model.has_pretrained() && HasAdapters(model)))
    section.Refuse("quantize", "freezes a model.pretrained, so it needs that and model.lora");
  if (model.has_adapter() && (!model.has_pretrained() || !model.layers().empty()))
    section.Refuse("adapter", "needs the whole model that it was made for, as model.pretrained");
  if (!model.has_lora()) return;
  const v1::LoraSpec& given = model.lora();
  Section lora(model.mutable_lora(), "model.lora.", status);
  lora.Number("dropout", std::nullopt, kFraction);
  if (model.has_adapter()) {
    if (given.has_rank() || given.has_alpha() || !given.targets().empty())
      section.Refuse("adapter", "has a rank, an alpha and targets; remove those of model.lora");
    return;
  }
  lora.Number("rank", 8, {1, 4096});
  lora.Number("alpha", 2.0 * model.lora().rank(), {0, 1e6, true});
  lora.Globs("targets");
}

}  // namespace

void ResolveModel(v1::JobSpec& spec, Status& status) {
  v1::ModelSpec& model = *spec.mutable_model();
  Section section(&model, "model.", status);
  if (!model.has_pretrained() && !model.config().fields().contains("model_type")) {
    section.Refuse("config.model_type",
                   "is required, as in `model: {{config: {{model_type: gpt2}}}}`, unless there is "
                   "a model.pretrained");
  }
  section.Globs("trainable");
  if (model.layers_size() > kMaxBlocks ||
      (!model.layers().empty() && std::ranges::min(model.layers()) < 0))
    section.Refuse("layers", "must list up to {} blocks, counted from 0", kMaxBlocks);
  ResolveRevision(model, section);
  ResolveAdapters(model, status);
}

void ResolveData(v1::JobSpec& spec, Status& status) {
  v1::DataSpec& data = *spec.mutable_data();
  Section section(&data, "data.", status);
  for (const auto& [key, paths] : PathLists(data)) {
    if (paths->size() > kMaxFiles)
      section.Refuse(key, "lists {} files; the limit is {}", paths->size(), kMaxFiles);
  }
  if (Lowercase(data.tokenizer()) == kByteTokenizer ||
      (data.tokenizer().empty() && !spec.model().has_pretrained()))
    data.set_tokenizer(std::string(kByteTokenizer));
  ForEachPath(spec, [&](const std::string& key, std::string& path) {
    while (path.starts_with(kVolumePrefix))
      path.erase(0, path.find_first_not_of('/', kVolumePrefix.size()));
    if (path.empty() || path.find('\0') != std::string::npos || !IsUtf8(path))
      status.Update(Invalid("{} holds \"{}\", which is not a path in UTF-8", key, Printable(path)));
  });
  section.Number("sequence_length", std::nullopt, {1, kLongestSequence});
  section.Number("valid_fraction", std::nullopt, {0, 1, true, true});
  if (data.has_format())
    section.Choice("format",
                   {"text", "jsonl", "csv", "tsv", "tokens", "uint16", "uint32", "uint64"});
  if (!data.weights().empty() && data.weights_size() != data.train_size())
    section.Refuse("weights", "lists {}, but data.train lists {}; give one for each",
                   data.weights_size(), data.train_size());
  if (!std::ranges::all_of(data.weights(),
                           [](double weight) { return weight > 0 && weight <= 1e12; }))
    section.Refuse("weights", "must each be above 0; to leave a source out, remove it");
}

void ResolveSample(v1::SampleSpec& sample, const std::string& prefix, int max_prompts,
                   Status& status) {
  Section section(&sample, prefix, status);
  if (sample.prompts().empty() || sample.prompts_size() > max_prompts)
    section.Refuse("prompts", "must list from 1 to {} texts", max_prompts);
  if (!std::ranges::all_of(sample.prompts(),
                           [](const std::string& prompt) { return IsUtf8(prompt); }))
    section.Refuse("prompts", "has one that is not UTF-8");
  section.Number("tokens", std::nullopt, {1, 4096});
  section.Number("top_k", std::nullopt, {1, 1 << 24});
  section.Number("temperature", std::nullopt, {0, 100});
  if (sample.has_top_k() && sample.has_temperature() && sample.temperature() == 0)
    section.Refuse("top_k", "has no effect at a temperature of 0; remove one");
}

void ForEachPath(v1::JobSpec& spec,
                 absl::FunctionRef<void(const std::string& key, std::string& path)> visit) {
  if (spec.model().has_pretrained())
    visit("model.pretrained", *spec.mutable_model()->mutable_pretrained());
  if (spec.model().has_adapter()) visit("model.adapter", *spec.mutable_model()->mutable_adapter());
  if (spec.model().has_generator())
    visit("model.generator", *spec.mutable_model()->mutable_generator());
  v1::DataSpec& data = *spec.mutable_data();
  if (data.has_chat_template() && IsTemplateFile(data.chat_template()))
    visit("data.chat_template", *data.mutable_chat_template());
  if (!data.tokenizer().empty() && Lowercase(data.tokenizer()) != kByteTokenizer)
    visit("data.tokenizer", *data.mutable_tokenizer());
  for (const auto& [key, paths] : PathLists(data)) {
    for (std::string& path : *paths) visit(fmt::format("data.{}", key), path);
  }
}

std::vector<std::string> DataPaths(v1::JobSpec spec) {
  std::vector<std::string> paths;
  ForEachPath(spec, [&](const std::string& /*key*/, std::string& path) { paths.push_back(path); });
  return paths;
}

}  // namespace halfstep
