// `halfstep manifest`.

#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <regex>

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/local/script_command.h"
#include "cli/render/batch_job.h"
#include "cli/render/display.h"
#include "common/sandbox.h"
#include "common/spec/job_file.h"
#include "common/spec/spec.h"
#include "common/text.h"

namespace halfstep::cli {
namespace {

// Linux takes 128 KiB in one argument.
constexpr size_t kMaxSpecArgumentBytes = 100'000;

struct ManifestOptions {
  std::string job;  // A job file, or a script's path in the image.
  std::vector<std::string> overrides;
  std::vector<std::string> script_arguments;
  BatchJob batch;
  bool trusts_remote_code = false;
  bool allows_downloads = false;
};

Status CheckKubernetesName(const char* flag, const std::string& name) {
  if (name.size() <= 63 && std::regex_match(name, std::regex("[a-z0-9]([-a-z0-9.]*[a-z0-9])?")))
    return OkStatus();
  return Invalid(
      "\"{}\" cannot be a name in Kubernetes; give {} one of up to 63 lower-case letters, digits "
      "and hyphens",
      name, flag);
}

// Kubernetes takes no capitals, spaces or underscores, which names of files often have.
std::string AsKubernetesName(const std::string& name) {
  return std::regex_replace(Lowercase(name.substr(0, 64)), std::regex("[_ ]"), "-");
}

StatusOr<std::vector<std::string>> ScriptPodCommand(const ManifestOptions& options,
                                                    BatchJob& batch) {
  if (!options.overrides.empty() || options.trusts_remote_code || options.allows_downloads)
    return Invalid(
        "--set, --trust-remote-code and --allow-downloads are for a job file; a script takes its "
        "arguments after --");
  if (batch.name.empty()) batch.name = AsKubernetesName(Path(options.job).stem());
  std::vector<std::string> command = {"python3", options.job};
  command.insert(command.end(), options.script_arguments.begin(), options.script_arguments.end());
  for (std::string& word : command) {
    if (HasControlCharacter(word)) return Invalid("the argument {} has a control character", word);
    word = Unexpanded(word);
  }
  return command;
}

StatusOr<std::vector<std::string>> JobFilePodCommand(const ManifestOptions& options,
                                                     BatchJob& batch) {
  HS_RETURN_IF_ERROR(CheckScript(options.job, options.script_arguments));
  HS_ASSIGN_OR_RETURN(JobFile file, ReadJobFile(options.job, options.overrides));
  for (const std::string& note : file.notes) Remark(note);
  if (batch.name.empty()) batch.name = AsKubernetesName(file.spec.name());
  HS_RETURN_IF_ERROR(CheckKubernetesName("--name", batch.name));
  file.spec.set_name(batch.name);
  HS_ASSIGN_OR_RETURN(const v1::JobSpec resolved, ResolveSpec(file.spec));
  HS_RETURN_IF_ERROR(CheckEnoughWorkers(resolved, batch.workers));
  google::protobuf::util::JsonPrintOptions style;
  style.preserve_proto_field_names = true;
  std::string text;
  HS_CHECK(google::protobuf::util::MessageToJsonString(file.spec, &text, style).ok());
  // In ASCII, since YAML gives some other characters a meaning.
  text = Json::parse(text).dump(-1, ' ', /*ensure_ascii=*/true);
  if (text.size() > kMaxSpecArgumentBytes)
    return Invalid("the job has {} bytes, but a manifest holds up to {}", text.size(),
                   kMaxSpecArgumentBytes);
  std::vector<std::string> command = {"halfstep", "join", "--spec=" + Unexpanded(text),
                                      "--device=" + batch.device};
  if (options.trusts_remote_code) command.emplace_back("--trust-remote-code");
  if (options.allows_downloads) command.emplace_back("--allow-downloads");
  for (const char* flag : {"--name=$(HALFSTEP_NAME)", "--node=$(NODE_NAME)",
                           "--advertise-host=$(HALFSTEP_ADVERTISE_HOST)",
                           "--metrics=$(HALFSTEP_METRICS)", "--group-writable"})
    command.push_back(std::string("--worker-flag=") + flag);
  return command;
}

Status RunManifest(const GlobalOptions& global, const ManifestOptions& options) {
  BatchJob batch = options.batch;
  if (batch.coordinator.empty()) batch.coordinator = global.coordinator;
  if (!batch.coordinator.empty()) HS_RETURN_IF_ERROR(Address::Parse(batch.coordinator).status());
  if (!batch.owner.empty()) HS_RETURN_IF_ERROR(CheckOwnerName(batch.owner));
  if (batch.image.empty())
    return Invalid("--image is empty; name a container image that has Halfstep");
  HS_ASSIGN_OR_RETURN(
      const std::vector<std::string> command,
      IsScript(options.job) ? ScriptPodCommand(options, batch) : JobFilePodCommand(options, batch));
  HS_RETURN_IF_ERROR(CheckKubernetesName("--name", batch.name));
  HS_RETURN_IF_ERROR(CheckKubernetesName("--release", batch.release));
  if (!batch.queue.empty()) HS_RETURN_IF_ERROR(CheckKubernetesName("--queue", batch.queue));
  const Json manifest = BatchJobManifest(batch, command);
  global.json ? PrintJson(manifest) : Print(YamlText(manifest));
  return OkStatus();
}

void AddReleaseFlags(CLI::App& command, BatchJob& batch) {
  const auto add = [&](const char* flag, std::string& value, const char* help) {
    return command.add_option(flag, value, help)
        ->type_name("NAME")
        ->capture_default_str()
        ->group("The chart's release, in the same namespace");
  };
  CLI::Option* insecure =
      command.add_flag("--insecure", batch.is_insecure, "For a chart whose security is off");
  add("--release", batch.release, "Helm's name for it, which gives the defaults below");
  add("--coordinator", batch.coordinator, "Its Service")->type_name("HOST:PORT");
  add("--claim", batch.claim, "Its volume's PersistentVolumeClaim");
  add("--tls-secret", batch.tls_secret, "Its Secret with ca.crt")->excludes(insecure);
  add("--token-secret", batch.token_secret, "Its Secret with the tokens")->excludes(insecure);
  add("--owner", batch.owner, "Submit with this named submitter's token")->excludes(insecure);
}

}  // namespace

void AddManifestCommand(CommandRegistry& registry) {
  const auto [command, options] =
      registry.Add("manifest", "Print a Kubernetes Job whose pods train one job", &RunManifest);
  BatchJob& batch = options.batch;
  AddJobFile(command, options.job, options.overrides);
  command.get_option("JOB")->description(
      "A job file here; or a Python script, by its path in the image");
  AddScriptArguments(command, options.script_arguments);
  command.add_option("--image", batch.image, "An image that has Halfstep")->required();
  command.add_option(
      "--name", batch.name,
      "The name of the Kubernetes Job and of the training job; default the name in JOB");
  command.add_option("--workers", batch.workers, "Pods, each with one worker")
      ->check(CLI::Range(1, kMaxWorkers))
      ->capture_default_str();
  command.add_option("--device", batch.device, "With cuda, each pod has a GPU")
      ->check(CLI::IsMember({"cuda", "cpu"}))
      ->capture_default_str();
  command.add_option("--cpu", batch.cpu, "Cores to request for each pod")->capture_default_str();
  command.add_option("--memory", batch.memory, "Memory to request for each pod")
      ->capture_default_str();
  command.add_option("--queue", batch.queue, "A LocalQueue of Kueue, which then admits the Job");
  command.add_flag("--trust-remote-code", options.trusts_remote_code,
                   "Run the Python code that the model comes with");
  command.add_flag("--allow-downloads", options.allows_downloads,
                   "Let the pods download from the hub");
  AddReleaseFlags(command, batch);
  registry.AddJsonFlag(command, "Print JSON in place of YAML");
}

}  // namespace halfstep::cli
