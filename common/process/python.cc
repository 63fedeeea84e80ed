#include "common/process/python.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <unistd.h>

#include <cstdlib>

#include "common/process/process.h"
#include "common/text.h"

namespace halfstep {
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

// The folder that has the Python package which came with this program, in a checkout or a wheel.
// Empty if the program came alone.
Path OwnPackages() {
  const Path bin = SiblingProgram("").value_or(Path()).parent_path();
  for (const Path& folder : {bin / "../../python", bin / "../../.."}) {
    if (std::error_code error; std::filesystem::exists(folder / "halfstep/stock/worker.py", error))
      return RealPath(folder).value_or(folder);
  }
  return {};
}

std::string HowToInstall(const std::string& python) {
  const Path packages = OwnPackages();
  // By its name alone, pip would look for the package on PyPI unless it is installed already.
  const std::string source = packages.empty()                  ? "."
                             : packages.filename() == "python" ? packages.parent_path().string()
                                                               : "halfstep";
  return fmt::format(
      "install it with `{} -m pip install {}`{}, or set HALFSTEP_PYTHON to a Python that has "
      "halfstep[transformers]",
      ShellWord(python), ShellWord(source + "[transformers]"),
      packages.empty() ? " in a clone of Halfstep" : "");
}

// Runs `code`, which sees `sys`. Nothing is imported from the working folder, since on a cluster
// that is the volume, where any submitter can put a file.
std::vector<std::string> ArgumentsFor(const std::string& code) {
  const Path packages = OwnPackages();
  return {"-c",
          "import sys; own = sys.argv.pop(1); "
          "sys.path = [p for p in [own, *sys.path] if p]; " +
              code,
          packages.filename() == "python" ? packages.string() : ""};
}

}  // namespace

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

StatusOr<std::vector<std::string>> PythonEnvironment(const std::string& device, int threads,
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

StatusOr<Command> EngineCommand(const std::string& module) {
  const StatusOr<Path> python = FindPython();
  if (!python.ok())
    return Invalid("the transformers engine needs Python; {}", HowToInstall("python3"));
  HS_ASSIGN_OR_RETURN(
      Process check,
      Process::Start(
          *python,
          ArgumentsFor("from importlib.util import find_spec; sys.exit(not all(map(find_spec, "
                       "'halfstep datasets grpc_reflection peft prometheus_client sacrebleu torch "
                       "transformers xxhash'.split())))"),
          "/dev/null", {.is_foreign = true}));
  if (check.Wait() != 0)
    return Invalid("the transformers engine is not installed; {}", HowToInstall(*python));
  return Command{*python, ArgumentsFor(fmt::format("from {} import main; main()", module))};
}

}  // namespace halfstep
