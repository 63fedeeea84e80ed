#include "cli/local/local_engine.h"

#include <algorithm>

#include "common/host.h"
#include "common/process/process.h"
#include "common/process/python.h"
#include "common/remote_names.h"
#include "common/spec/inputs.h"
#include "common/storage/hub_cache.h"
#include "common/storage/model_files.h"
#include "common/text.h"

namespace halfstep::cli {
namespace {

// `part` is "model", or "tokenizer" for a folder whose weights are not needed.
Status Download(const std::string& name, const std::string& revision, const std::string& part) {
  if (!IsHubName(name)) return OkStatus();
  const std::optional<Path> cached = FindInHubCache(name, revision);
  if (cached && (part == "tokenizer" || HasWeights(*cached))) return OkStatus();
  StatusOr<Command> command = EngineCommand("halfstep.stock.download");
  if (!command.ok()) return OkStatus();
  command->arguments.insert(command->arguments.end(), {name, revision, part});
  HS_ASSIGN_OR_RETURN(Process process, Process::Start(command->program, command->arguments, {},
                                                      {.is_foreign = true}));
  return process.Wait() == 0 ? OkStatus() : Invalid("cannot download {}", name);
}

}  // namespace

StatusOr<std::vector<std::string>> WorkerFlags(const EngineChoice& choice,
                                               const WorkerOptions& options, int count) {
  const int threads = options.threads > 0 ? options.threads : std::max(1, UsableCores() / count);
  std::vector<std::string> flags = {"--engine",     choice.engine, "--device",
                                    options.device, "--threads",   std::to_string(threads)};
  if (choice.engine == kNativeEngine) return flags;
  if (const Status missing = EngineCommand("halfstep.stock.worker").status(); !missing.ok())
    return Invalid("the job needs the transformers engine, because {}. But {}", choice.reason,
                   Message(missing));
  if (options.trusts_remote_code) flags.emplace_back("--trust-remote-code");
  return flags;
}

Status DownloadModels(const v1::JobSpec& spec) {
  const v1::ModelSpec& model = spec.model();
  HS_RETURN_IF_ERROR(Download(model.pretrained(),
                              model.has_commit() ? model.commit() : model.revision(), "model"));
  HS_RETURN_IF_ERROR(Download(model.adapter(), "", "model"));
  return Download(
      Lowercase(spec.data().tokenizer()) == kByteTokenizer ? "" : spec.data().tokenizer(), "",
      "tokenizer");
}

}  // namespace halfstep::cli
