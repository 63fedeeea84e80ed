#include "common/spec/job_file.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <algorithm>

#include "common/remote_names.h"
#include "common/sandbox.h"
#include "common/spec/combinations.h"
#include "common/spec/remotes.h"
#include "common/spec/spec.h"
#include "common/spec/spec_reader.h"
#include "common/text.h"
#include "common/text_reader.h"

namespace halfstep {
namespace {

using Kind = YamlNode::Kind;

void SetLines(YamlNode& node, int line) {
  node.line = line;
  for (YamlNode& child : node.children) SetLines(child, line);
}

// The entry at a path of keys, made if it is missing. Null if the path runs through a value.
YamlNode* Reach(YamlNode& root, const std::vector<std::string>& keys) {
  YamlNode* node = &root;
  for (const std::string& key : keys) {
    if (node->kind == Kind::kNull) node->kind = Kind::kMap;
    if (size_t index = 0; node->kind == Kind::kList && absl::SimpleAtoi(key, &index) &&
                          index < node->children.size()) {
      node = &node->children[index];
      continue;
    }
    if (node->kind != Kind::kMap) return nullptr;
    const auto found = std::ranges::find_if(
        node->children, [&](const YamlNode& entry) { return SameKey(entry.key, key); });
    node = found != node->children.end() ? &*found
                                         : &node->children.emplace_back(YamlNode{.key = key});
  }
  return node;
}

Status Override(YamlNode& root, const std::string& assignment) {
  const size_t equals = assignment.find('=');
  const std::vector<std::string> keys = absl::StrSplit(assignment.substr(0, equals), '.');
  if (equals == std::string::npos || keys.size() > kMaxYamlDepth ||
      std::ranges::count(keys, "") > 0) {
    return Invalid("--set {}: write KEY=VALUE, as in optimizer.lr=1e-3", assignment);
  }
  StatusOr<YamlNode> value = ParseYaml(assignment.substr(equals + 1));
  if (!value.ok()) {
    return Invalid("--set {}: the value is not YAML ({}); put text in double quotes", assignment,
                   Message(value.status()));
  }
  YamlNode* entry = Reach(root, keys);
  if (entry == nullptr)
    return Invalid(
        "--set {}: part of that key holds a value, not a mapping, or is past the end of a list",
        assignment);
  SetLines(*value, 0);
  value->key = entry->key;
  *entry = *std::move(value);
  return OkStatus();
}

// `--set optimizer.kind=sgd` also overrides the file's settings for Adam, and `--set epochs=1` its
// steps.
void DropSuperseded(YamlNode& root, const v1::JobSpec& spec, std::vector<std::string>& notes) {
  for (const IdleKey& idle : FindIdleKeys(spec)) {
    const auto is_overridden_selector = [&](const YamlNode& node) {
      return SameKey(node.key, idle.selector) && node.line == 0;
    };
    if (std::ranges::none_of(Reach(root, {idle.section})->children, is_overridden_selector))
      continue;
    YamlNode& entry = *Reach(root, {idle.section, idle.key});
    if (entry.line == 0) continue;
    entry.kind = Kind::kNull;
    notes.push_back(fmt::format("the file's {0}.{1} is left out, since {0}.{2} is {3}",
                                idle.section, idle.key, idle.selector, idle.choice));
  }
  const auto keep_override = [](YamlNode& one, YamlNode& other) {
    if ((one.line == 0) != (other.line == 0)) (one.line == 0 ? other : one).kind = Kind::kNull;
  };
  if (spec.has_steps() && spec.has_epochs())
    keep_override(*Reach(root, {"steps"}), *Reach(root, {"epochs"}));
  if (spec.schedule().has_warmup_steps() && spec.schedule().has_warmup_ratio())
    keep_override(*Reach(root, {"schedule", "warmup_steps"}),
                  *Reach(root, {"schedule", "warmup_ratio"}));
}

// `node` has passed as a message of this type, or is a model's config if that is null.
void ListResets(const YamlNode& node, const google::protobuf::Descriptor* type,
                const std::string& prefix, v1::Amendment& amendment) {
  for (const YamlNode& entry : node.children) {
    const google::protobuf::FieldDescriptor* field = nullptr;
    for (int i = 0; type != nullptr && i < type->field_count(); ++i) {
      if (SameKey(entry.key, type->field(i)->name())) field = type->field(i);
    }
    const std::string key = prefix + (field != nullptr ? field->name() : entry.key);
    if (entry.kind == Kind::kNull || (entry.kind == Kind::kList && entry.children.empty())) {
      amendment.add_reset(key);
    } else if (entry.kind == Kind::kMap && field != nullptr && !field->is_repeated()) {
      const bool is_config = field->message_type() == google::protobuf::Struct::descriptor();
      ListResets(entry, is_config ? nullptr : field->message_type(), key + ".", amendment);
    }
  }
}

// Puts a config.json under model.config.
YamlNode AsJob(YamlNode root) {
  if (std::ranges::count(root.children, "model_type", &YamlNode::key) == 0) return root;
  YamlNode job;
  root.key = "config";
  *Reach(job, {"model", "config"}) = std::move(root);
  return job;
}

StatusOr<JobFile> Interpret(YamlNode root, const std::vector<std::string>& overrides,
                            const std::string& default_name, bool for_probe) {
  if (root.kind == Kind::kNull)
    return Invalid("it is empty; a job needs model, data.train and steps");
  if (root.kind != Kind::kMap)
    return Invalid("it is not a job: that is a mapping with model, data.train and steps");
  if (for_probe) root = AsJob(std::move(root));
  for (const std::string& assignment : overrides) HS_RETURN_IF_ERROR(Override(root, assignment));
  JobFile file;
  HS_ASSIGN_OR_RETURN(file.spec, ReadSpec(root));
  DropSuperseded(root, file.spec, file.notes);
  HS_ASSIGN_OR_RETURN(file.spec, ReadSpec(root));
  if (file.spec.name().empty()) file.spec.set_name(Abridge(Printable(default_name), 64));
  HS_RETURN_IF_ERROR((for_probe ? ResolveProbeSpec : ResolveSpec)(file.spec).status());
  return file;
}

StatusOr<JobFile> Read(const Path& path, const std::vector<std::string>& overrides,
                       bool for_probe) {
  HS_ASSIGN_OR_RETURN(const std::string text, ReadText(path, kMaxSpecBytes));
  StatusOr<YamlNode> root = ParseYaml(text);
  HS_RETURN_IF_ERROR(Annotate(root.status(), path.string()));
  StatusOr<JobFile> file = Interpret(*std::move(root), overrides, path.stem(), for_probe);
  HS_RETURN_IF_ERROR(Annotate(file.status(), path.string()));
  if (file->spec.has_script())
    return Invalid("{}: script is not a key of a job file; run the script itself", path.string());
  return file;
}

}  // namespace

StatusOr<JobFile> ReadJobFile(const Path& path, const std::vector<std::string>& overrides) {
  return Read(path, overrides, /*for_probe=*/false);
}

StatusOr<JobFile> ParseJobText(std::string_view text, const std::vector<std::string>& overrides,
                               const std::string& default_name, bool for_probe) {
  HS_ASSIGN_OR_RETURN(const std::string decoded, DecodeText(text, "the job"));
  HS_ASSIGN_OR_RETURN(YamlNode root, ParseYaml(decoded));
  if (decoded.find('\n') == std::string::npos) SetLines(root, YamlNode::kUnnumbered);
  return Interpret(std::move(root), overrides, default_name, for_probe);
}

StatusOr<JobFile> ReadProbeFile(const Path& path, const std::vector<std::string>& overrides) {
  std::error_code error;
  return Read(std::filesystem::is_directory(path, error) ? path / "config.json" : path, overrides,
              /*for_probe=*/true);
}

StatusOr<JobFile> JobOfModel(const std::string& pretrained,
                             const std::vector<std::string>& overrides) {
  YamlNode root;
  *Reach(root, {"model", "pretrained"}) = {
      .kind = Kind::kScalar, .text = pretrained, .key = "pretrained"};
  return Interpret(std::move(root), overrides, "model", /*for_probe=*/true);
}

StatusOr<v1::Amendment> ReadAmendment(const std::vector<std::string>& assignments) {
  YamlNode root{.kind = Kind::kMap};
  for (const std::string& assignment : assignments) HS_RETURN_IF_ERROR(Override(root, assignment));
  v1::Amendment amendment;
  HS_ASSIGN_OR_RETURN(*amendment.mutable_set(), ReadSpec(root));
  ListResets(root, v1::JobSpec::descriptor(), "", amendment);
  return amendment;
}

Status AnchorPaths(const Path& file, v1::JobSpec& spec) {
  // A job that comes through a pipe has no folder of its own.
  std::error_code error;
  const bool in_folder =
      std::filesystem::is_regular_file(file, error) && !file.string().starts_with("/dev/");
  HS_ASSIGN_OR_RETURN(const Path folder, RealPath(in_folder ? file.parent_path() / "." : "."));
  ForEachPath(spec, [&](const std::string& key, std::string& path) {
    const Path whole = folder / path;
    const bool names_model = key.starts_with("model.") || key == "data.tokenizer";
    if (names_model
            ? IsHubName(path) && !path.ends_with(".json") && !std::filesystem::exists(whole, error)
            : NamesRemoteData(path, folder))
      return;
    if (HasRemoteName(path) &&
        !std::filesystem::exists(Sandbox{folder}.Expand(path).value_or(std::vector{whole}).front(),
                                 error))
      return;
    // The folder is resolved, so that the job compares equal from any working directory.
    const Path parent = std::filesystem::weakly_canonical(whole.parent_path(), error);
    path = error ? whole : whole.has_filename() ? parent / whole.filename() : parent;
  });
  return OkStatus();
}

}  // namespace halfstep
