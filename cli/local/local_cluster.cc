#include "cli/local/local_cluster.h"

#include <absl/time/clock.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>

#include "common/json_text.h"
#include "common/spec/json.h"
#include "common/storage/folder.h"

namespace halfstep::cli {
namespace {

constexpr int kRunFormatVersion = 1;
constexpr absl::Duration kStartTimeout = absl::Seconds(60);

Status StartFailure(const std::string& name, int wait_status, const Path& log) {
  if (WIFSIGNALED(wait_status))
    return Error(StatusCode::kAborted, "{} {}; see {}", name, EndingText(wait_status),
                 log.string());
  return Error(WEXITSTATUS(wait_status) == 2 ? StatusCode::kInvalidArgument : StatusCode::kAborted,
               "{} could not start: {}", name, LastLineOf(log));
}

// Returns the HOST:PORT of `url`.
std::string AuthorityOf(const std::string& url) {
  const size_t begin = url.find("//") + 2;
  return url.substr(begin, url.find('/', begin) - begin);
}

Status CheckRunFolderIsFree(const Path& folder) {
  std::error_code error;
  if (LocalCluster::IsRunFolder(folder)) return OkStatus();
  HS_RETURN_IF_ERROR(CheckFolderIsFree({folder}));
  const Path path = folder / "run.json";
  const StatusOr<nlohmann::json> run = ParseJsonObject(ReadFile(path, 1 << 20).value_or(""));
  if (!std::filesystem::exists(path, error) ||
      (run.ok() && run->contains("format_version") && run->contains("coordinator")))
    return OkStatus();
  return Invalid(
      "{} is not Halfstep's, and a run there would replace it; move it or use a new folder",
      path.lexically_normal().string());
}

}  // namespace

std::string LastLineOf(const Path& log) {
  std::string last;
  std::ifstream lines(log);
  for (std::string line; std::getline(lines, line);) last = line;
  return last;
}

StatusOr<std::unique_ptr<LocalCluster>> LocalCluster::Start(
    const Path& folder, std::vector<std::string> coordinator_flags) {
  HS_RETURN_IF_ERROR(CheckRunFolderIsFree(folder));
  for (const char* part : {"state", "logs"}) {
    if (const Status made = MakeFolders(folder / part); !made.ok())
      return Invalid("--dir: {}", Message(made));
  }
  StatusOr<File> lock = File::Lock(folder / "state/run.lock");
  if (absl::IsAborted(lock.status()))
    return Error(StatusCode::kAborted,
                 "another `halfstep run` is using {}; stop that one, or choose another --dir",
                 folder.string());
  HS_RETURN_IF_ERROR(lock.status());
  HS_ASSIGN_OR_RETURN(const Path root, RealPath(folder));

  std::unique_ptr<LocalCluster> cluster(new LocalCluster(root, *std::move(lock)));
  coordinator_flags.insert(coordinator_flags.end(), {"--state-dir", root / "state", "--volume",
                                                     root, "--drain-timeout", "0"});
  HS_RETURN_IF_ERROR(
      cluster->Add({"coordinator", "halfstep-coordinator", std::move(coordinator_flags)}));
  return cluster;
}

bool LocalCluster::IsRunFolder(const Path& folder) {
  std::error_code error;
  return std::filesystem::exists(folder / "state/coordinator.db", error);
}

// The coordinator goes first, or it would record the others as lost. So they have no one to drain
// to.
LocalCluster::~LocalCluster() {
  if (supervisor_.size() > 0) supervisor_.Stop(kCoordinator);
  supervisor_.SignalAll(SIGKILL);
}

std::vector<std::string> LocalCluster::FlagsOfWorker(size_t index,
                                                     std::vector<std::string> flags) const {
  flags.insert(flags.end(), {"--name", fmt::format("worker-{}", index), "--local-rank",
                             std::to_string(index), "--coordinator", address_.ToString(),
                             // Its coordinator is restarted for as long as it takes.
                             "--drain-timeout", "86400",
                             // Whatever the environment says of some other cluster.
                             "--token-file", "", "--ca-file", ""});
  return flags;
}

Status LocalCluster::AddWorkers(int count, const std::vector<std::string>& flags) {
  for (int i = 0; i < count; ++i) {
    const size_t index = daemons_.size() - 1;
    HS_RETURN_IF_ERROR(
        Add({fmt::format("worker-{}", index), "halfstep-worker", FlagsOfWorker(index, flags)}));
  }
  return WriteRunFile();
}

Status LocalCluster::ReplaceWorkers(const std::vector<std::string>& flags) {
  for (size_t i = kCoordinator + 1; i < daemons_.size(); ++i) {
    daemons_[i].flags = FlagsOfWorker(i - 1, flags);
    supervisor_.Stop(i);
  }
  return RestartExited().failure;
}

Status LocalCluster::ListScriptWorkers(std::vector<ListedWorker> workers) {
  script_workers_ = std::move(workers);
  return WriteRunFile();
}

Status LocalCluster::Add(Daemon daemon) {
  const size_t index = daemons_.size();
  daemons_.push_back(std::move(daemon));
  Status started =
      supervisor_.Add([this, index](bool is_retry) { return Launch(index, is_retry); });
  if (!started.ok()) daemons_.pop_back();
  return started;
}

StatusOr<Process> LocalCluster::Launch(size_t index, bool is_retry) {
  Daemon& daemon = daemons_[index];
  if (is_retry) daemon.metrics.clear();  // In case another process has taken the port.
  HS_ASSIGN_OR_RETURN(const Path program, SiblingProgram(daemon.program));
  const Path log = LogOf(daemon.name);
  const Path ready_file = folder_ / "state" / (daemon.name + ".ready");
  HS_RETURN_IF_ERROR(RemoveTree(ready_file));
  // A daemon that is restarted keeps its ports, so that workers and scrapers find it again.
  std::vector<std::string> flags = daemon.flags;
  flags.insert(flags.end(), {"--ready-file", ready_file, "--metrics",
                             daemon.metrics.empty() ? "127.0.0.1:0" : daemon.metrics});
  if (index == kCoordinator) {
    flags.insert(flags.end(), {"--listen", address_.ToString()});
    if (!daemon.metrics.empty()) flags.insert(flags.end(), {"--web", AuthorityOf(page_)});
  }
  HS_ASSIGN_OR_RETURN(Process process, Process::Start(program, flags, log));

  const absl::Time deadline = absl::Now() + kStartTimeout;
  StatusOr<std::string> ready;
  while (!(ready = ReadFile(ready_file, 4096)).ok()) {
    if (const std::optional<int> ended = process.Poll())
      return StartFailure(daemon.name, *ended, log);
    if (absl::Now() > deadline)
      return Error(StatusCode::kAborted, "{} did not start in time; see {}", daemon.name,
                   log.string());
    absl::SleepFor(absl::Milliseconds(5));
  }
  HS_RETURN_IF_ERROR(RemoveTree(ready_file));
  const Json addresses = Json::parse(*ready);
  daemon.metrics = addresses["metrics"];
  if (index == kCoordinator) {
    HS_ASSIGN_OR_RETURN(address_, Address::Parse(addresses["address"].get<std::string>()));
    page_ = addresses["web"];
  }
  return process;
}

bool LocalCluster::HasLiveWorker() {
  for (size_t i = kCoordinator + 1; i < daemons_.size(); ++i) {
    if (supervisor_.IsRunning(i)) return true;
  }
  return false;
}

LocalCluster::RestartReport LocalCluster::RestartExited() {
  const Supervisor::Report polled = supervisor_.Poll();
  RestartReport report{.failure = polled.failure};
  if (polled.restarted.empty()) return report;
  for (const Supervisor::Exit& exit : polled.restarted) {
    report.messages.push_back(fmt::format("{} {}, and was restarted", daemons_[exit.child].name,
                                          EndingText(exit.wait_status)));
  }
  if (const Status written = WriteRunFile(); !written.ok())
    report.messages.push_back(Message(written));
  return report;
}

Status LocalCluster::WriteRunFile() const {
  Json run = {{"format_version", kRunFormatVersion},
              {"coordinator",
               {{"pid", supervisor_.pid(kCoordinator)},
                {"address", address_.ToString()},
                {"metrics", daemons_[kCoordinator].metrics},
                {"web", page_}}},
              {"workers", Json::array()}};
  for (size_t i = kCoordinator + 1; i < daemons_.size(); ++i)
    run["workers"].push_back({{"pid", supervisor_.pid(i)}, {"metrics", daemons_[i].metrics}});
  for (const ListedWorker& worker : script_workers_)
    run["workers"].push_back({{"pid", worker.pid}, {"metrics", worker.metrics}});
  return WriteFileAtomically(folder_ / "run.json", run.dump(2) + "\n");
}

}  // namespace halfstep::cli
