#include "cli/local/script_command.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <unistd.h>

#include <cstdlib>

#include "common/text.h"

namespace halfstep::cli {
namespace {

std::string FromEnvironment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// As CUDA_VISIBLE_DEVICES would name them.
std::vector<std::string> VisibleGpus() {
  if (const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES"))
    return absl::StrSplit(chosen, ',', absl::SkipEmpty());
  std::vector<std::string> gpus;
  for (const std::string& name : ListFolder("/dev").value_or(std::vector<std::string>())) {
    if (MatchesGlob("nvidia[0-9]*", name)) gpus.push_back(std::to_string(gpus.size()));
  }
  return gpus;
}

}  // namespace

Status CheckScript(const Path& job, const std::vector<std::string>& arguments) {
  if (!IsScript(job)) {
    if (arguments.empty()) return OkStatus();
    return Invalid("the argument {} was not expected, since {} is no Python script; see --help",
                   arguments.front(), job.string());
  }
  const Status opened = File::OpenToRead(job).status();
  return opened.ok() ? opened : Invalid("{}", Message(opened));
}

StatusOr<Path> FindPython() {
  std::string name = FromEnvironment("HALFSTEP_PYTHON");
  if (name.empty()) name = "python3";
  std::vector<std::string> folders = absl::StrSplit(FromEnvironment("PATH"), ':');
  if (Path(name).has_parent_path()) folders = {""};
  for (const std::string& folder : folders) {
    if (Path path = Path(folder) / name; access(path.c_str(), X_OK) == 0) return path;
  }
  return Invalid("cannot run {}; set HALFSTEP_PYTHON to a Python that has halfstep[torch]", name);
}

StatusOr<std::vector<std::string>> ScriptEnvironment(const std::string& device, int threads,
                                                     int local_rank) {
  std::vector<std::string> variables = {"PYTHONUNBUFFERED=1"};
  if (threads > 0) variables.push_back(fmt::format("OMP_NUM_THREADS={}", threads));
  const std::vector<std::string> gpus = VisibleGpus();
  size_t index = gpus.empty() ? 0 : local_rank % gpus.size();
  if (device == "cpu") {
    variables.emplace_back("CUDA_VISIBLE_DEVICES=");
    return variables;
  }
  if (device != "auto" && device != "cuda" &&
      !(device.starts_with("cuda:") && absl::SimpleAtoi(device.substr(5), &index)))
    return Invalid("--device is \"{}\", but must be auto, cpu, cuda or cuda:N", device);
  if (index < gpus.size()) {
    variables.push_back("CUDA_VISIBLE_DEVICES=" + gpus[index]);
  } else if (index > 0) {
    return Invalid("--device is {}, but this machine has {}", device,
                   Count(std::ssize(gpus), "GPU"));
  }
  return variables;
}

}  // namespace halfstep::cli
