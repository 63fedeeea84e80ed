#include "worker/engine/checkpoint/model_folder.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>

#include "common/checksum.h"
#include "common/float16.h"
#include "common/json_text.h"
#include "common/remote_names.h"
#include "common/spec/inputs.h"
#include "common/storage/hub_cache.h"
#include "common/text.h"
#include "common/text_reader.h"
#include "worker/engine/checkpoint/checkpoint.h"

namespace halfstep {
namespace {

constexpr const char* kTemplateFolder = "additional_chat_templates";
constexpr int64_t kMaxSmallFileBytes = 128 << 20;
constexpr size_t kMaxWeightFiles = 1000;
constexpr const char* kIndexName = "model.safetensors.index.json";

Status Narrow(const TensorInfo& tensor, std::span<const float> values, std::span<std::byte> out) {
  for (size_t i = 0; i < values.size(); ++i) {
    if (!FitsIn(tensor.dtype, std::abs(values[i])))
      return Error(StatusCode::kOutOfRange,
                   "{} holds {:g}, which is too large for {}; change export.dtype", tensor.name,
                   values[i], NameOf(tensor.dtype));
    const uint16_t bits =
        tensor.dtype == DType::kF16 ? F16FromFloat(values[i]) : BF16FromFloat(values[i]);
    std::memcpy(&out[2 * i], &bits, sizeof(bits));
  }
  return OkStatus();
}

}  // namespace

StatusOr<ModelFolder> ModelFolder::Find(const std::string& name, const Sandbox& sandbox,
                                        const std::string& revision) {
  HS_ASSIGN_OR_RETURN(const Path path, sandbox.LocateInput(name));
  std::error_code error;
  if (std::filesystem::is_directory(path, error)) return ModelFolder(path, sandbox);
  if (std::filesystem::exists(path, error))
    return Invalid("{} is a file; name the folder that has config.json", path.string());
  if (!IsHubName(name)) return Invalid("there is no folder {}", path.string());

  const std::optional<Path> snapshot = FindInHubCache(name, revision);
  if (!snapshot) {
    const Status missing = Invalid(
        "{0} is neither a folder nor in the Hugging Face cache at {1}; download it with `hf "
        "download {0} --include '*.json' --include '*.safetensors' --include '*.jinja'`",
        name, HubCache().string());
    // Under a folder that exists, it is more likely a mistyped path than a name.
    const bool has_parent =
        Path(name).has_parent_path() && std::filesystem::exists(path.parent_path(), error);
    return has_parent ? missing : AsUnsupported(missing);
  }
  // The cache is the operator's choice, as the roots are.
  Sandbox wider = sandbox;
  if (wider.confines()) wider.roots.push_back(snapshot->parent_path().parent_path());
  return ModelFolder(*snapshot, std::move(wider), snapshot->filename());
}

bool ModelFolder::Has(const std::string& name) const {
  std::error_code error;
  return std::filesystem::exists(std::filesystem::symlink_status(path_ / name, error));
}

Status ModelFolder::ReadIfThere(const std::string& name, SmallFiles& files) const {
  if (!Has(name)) return OkStatus();
  HS_ASSIGN_OR_RETURN(const Path path, sandbox_.LocateInput(path_ / name));
  StatusOr<std::string> content = name.ends_with(".model") ? ReadFile(path, kMaxSmallFileBytes)
                                                           : ReadText(path, kMaxSmallFileBytes);
  HS_ASSIGN_OR_RETURN(files[name], std::move(content));
  return OkStatus();
}

StatusOr<nlohmann::json> ModelFolder::ReadJson(const std::string& name) const {
  SmallFiles files;
  HS_RETURN_IF_ERROR(ReadIfThere(name, files));
  if (files.empty()) return Invalid("{} has no {}", path_.string(), name);
  StatusOr<nlohmann::json> json = ParseJsonObject(files[name]);
  if (!json.ok()) return Invalid("{} {}", (path_ / name).string(), Message(json.status()));
  return json;
}

StatusOr<nlohmann::json> ModelFolder::ReadConfig() const {
  if (!Has("config.json") && Has(kAdapterConfigFile))
    return AsUnsupported(
        Invalid("{} holds only PEFT adapters; name it as model.adapter, and their model as "
                "model.pretrained",
                path_.string()));
  if (!Has("config.json") && Has("model/config.json"))
    return Invalid("{0} is a job's folder; its model is in {0}/model", path_.string());
  return ReadJson("config.json");
}

Status ModelFolder::ExplainMissingWeights() const {
  const std::vector<std::string> names = ListFolder(path_).value_or(std::vector<std::string>());
  const auto first = [&](const std::vector<std::string>& globs) {
    return std::ranges::find_if(names,
                                [&](const std::string& name) { return MatchesAny(globs, name); });
  };
  if (const auto shard = first({"model-*.safetensors"}); shard != names.end())
    return Invalid("{} has {}, but not {}; download that too", path_.string(), *shard, kIndexName);
  if (const auto pickle = first({"pytorch_model*.bin", "*.pt", "*.pth", "*.ckpt"});
      pickle != names.end()) {
    return AsUnsupported(Invalid(
        "{} has only pickled weights ({}), which can run code and are not read; download its "
        "safetensors, or load it with transformers and call save_pretrained",
        path_.string(), *pickle));
  }
  return Invalid("{} has no {}", path_.string(), kWeightsFile);
}

StatusOr<StoredTensors> ModelFolder::OpenWeights() const {
  std::set<std::string> names;
  if (Has(kWeightsFile)) {
    names.insert(kWeightsFile);
  } else if (Has(kIndexName)) {
    HS_ASSIGN_OR_RETURN(const nlohmann::json index, ReadJson(kIndexName));
    for (const nlohmann::json& name : index.value("weight_map", nlohmann::json())) {
      if (!name.is_string() || Path(name.get<std::string>()).has_parent_path() ||
          names.size() > kMaxWeightFiles)
        return Invalid("{} must name up to {} files beside it", (path_ / kIndexName).string(),
                       kMaxWeightFiles);
      names.insert(name.get<std::string>());
    }
  } else {
    // The transformers engine downloads what the cache lacks.
    return commit_.empty() ? ExplainMissingWeights() : AsUnsupported(ExplainMissingWeights());
  }
  std::vector<Path> files;
  for (const std::string& name : names) {
    HS_ASSIGN_OR_RETURN(files.emplace_back(), sandbox_.LocateInput(path_ / name));
  }
  StatusOr<StoredTensors> tensors = StoredTensors::Open(files);
  if (absl::IsDataLoss(tensors.status()) || absl::IsNotFound(tensors.status()))
    return Invalid("{}; download it again", Message(tensors.status()));
  return tensors;
}

StatusOr<StoredTensors> ModelFolder::OpenAdapterWeights() const {
  if (!Has(kAdapterWeightsFile))
    return AsUnsupported(Invalid("{} has no {}", path_.string(), kAdapterWeightsFile));
  HS_ASSIGN_OR_RETURN(const Path file, sandbox_.LocateInput(path_ / kAdapterWeightsFile));
  return StoredTensors::Open(std::span(&file, 1));
}

Status ModelFolder::ReadTokenizerFiles(SmallFiles& files) const {
  for (const char* name : kTokenizerFiles) HS_RETURN_IF_ERROR(ReadIfThere(name, files));
  return Has(kTemplateFolder) ? GatherChatTemplates(files) : OkStatus();
}

Status ModelFolder::GatherChatTemplates(SmallFiles& files) const {
  constexpr size_t kMaxTemplates = 16;
  HS_ASSIGN_OR_RETURN(const Path folder, sandbox_.LocateInput(path_ / kTemplateFolder));
  HS_ASSIGN_OR_RETURN(std::vector<std::string> names, ListFolder(folder));
  std::erase_if(names, [](const std::string& name) { return !name.ends_with(".jinja"); });
  if (names.empty()) return OkStatus();
  if (names.size() > kMaxTemplates)
    return Invalid("{} has over {} templates", folder.string(), kMaxTemplates);
  SmallFiles templates;
  if (auto usual = files.extract("chat_template.jinja")) templates["default"] = usual.mapped();
  for (const std::string& name : names)
    HS_RETURN_IF_ERROR(ReadIfThere(Path(kTemplateFolder) / name, templates));
  StatusOr<nlohmann::json> settings =
      ParseJsonObject(files.try_emplace("tokenizer_config.json", "{}").first->second);
  if (!settings.ok()) return Invalid("tokenizer_config.json {}", Message(settings.status()));
  nlohmann::json& list = (*settings)["chat_template"] = nlohmann::json::array();
  for (const auto& [name, source] : templates) {
    if (!IsUtf8(name + source)) return Invalid("the chat template {} is not UTF-8", name);
    list.push_back({{"name", Path(name).stem().string()}, {"template", source}});
  }
  files["tokenizer_config.json"] = settings->dump(2) + "\n";
  return OkStatus();
}

Status ReadTokenizerFiles(const std::string& name, const Sandbox& sandbox, SmallFiles& files) {
  HS_ASSIGN_OR_RETURN(const Path path, sandbox.LocateInput(name));
  std::error_code error;
  const bool is_file = std::filesystem::is_regular_file(path, error) ||
                       (name.ends_with(".json") && !std::filesystem::exists(path, error));
  if (is_file) {
    HS_ASSIGN_OR_RETURN(files["tokenizer.json"], ReadText(path, kMaxSmallFileBytes));
    // The files beside one of another name may well be another tokenizer's.
    if (path.filename() != "tokenizer.json") return OkStatus();
  }
  HS_ASSIGN_OR_RETURN(const ModelFolder folder,
                      ModelFolder::Find(is_file ? path.parent_path().string() : name, sandbox));
  HS_RETURN_IF_ERROR(folder.ReadTokenizerFiles(files));
  return files.contains("tokenizer.json")
             ? OkStatus()
             : AsUnsupported(Invalid("{} has no tokenizer.json", name));
}

StatusOr<std::vector<v1::ExportedFile>> WriteModelFolder(const Path& weights,
                                                         std::span<const TensorInfo> tensors,
                                                         const FloatSource& source,
                                                         const SmallFiles& files) {
  std::vector<float> values;
  const auto convert = [&](size_t index, int64_t offset, std::span<std::byte> out) {
    const TensorInfo& tensor = tensors[index];
    values.resize(out.size() / SizeOf(tensor.dtype));
    HS_RETURN_IF_ERROR(source(index, offset / SizeOf(tensor.dtype), values));
    if (tensor.dtype != DType::kF32) return Narrow(tensor, values, out);
    std::memcpy(out.data(), values.data(), out.size());
    return OkStatus();
  };
  HS_ASSIGN_OR_RETURN(const WrittenFile file, WriteIfThereIsRoom(weights, tensors, convert));
  std::vector<v1::ExportedFile> written(1);
  written[0].set_name(weights.filename());
  written[0].set_xxh3(file.checksum);
  for (const auto& [name, content] : files) {
    HS_RETURN_IF_ERROR(WriteFileAtomically(weights.parent_path() / name, content));
    written.emplace_back().set_name(name);
    written.back().set_xxh3(ChecksumOf(content));
  }
  return written;
}

}  // namespace halfstep
