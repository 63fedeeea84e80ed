#pragma once

#include <memory>
#include <string>
#include <vector>

#include "common/process/address.h"
#include "common/process/supervisor.h"

namespace halfstep::cli {

// Returns the last line of a daemon's `log`, in which one that cannot start says why.
std::string LastLineOf(const Path& log);

// Runs the coordinator and the workers of one run folder, on free loopback ports. The daemons end
// with the LocalCluster. Use it only from the main thread.
class LocalCluster {
 public:
  // Locks `folder` against another run, and starts the coordinator with `folder` as its volume.
  // Refuses a new folder in which someone's files have the names that a run uses.
  static StatusOr<std::unique_ptr<LocalCluster>> Start(
      const Path& folder, std::vector<std::string> coordinator_flags = {});

  // Returns whether a run has used `folder`.
  static bool IsRunFolder(const Path& folder);

  ~LocalCluster();

  // Returns the coordinator's address, which stays the same across restarts.
  const Address& address() const { return address_; }

  // Returns the URL of the coordinator's page.
  const std::string& page() const { return page_; }

  // Returns the run folder, as an absolute path.
  const Path& folder() const { return folder_; }
  // Returns where the daemon `name` writes its output.
  Path LogOf(const std::string& name) const { return folder_ / "logs" / (name + ".log"); }

  // A worker's entry in run.json.
  struct ListedWorker {
    pid_t pid = 0;
    std::string metrics;
  };
  // Writes run.json with these `workers`, which are a script's processes and not this object's.
  Status ListScriptWorkers(std::vector<ListedWorker> workers);

  // Starts `count` workers with `flags`, waits until each is ready, and writes run.json.
  Status AddWorkers(int count, const std::vector<std::string>& flags);

  // Stops the workers, and starts as many again with `flags`.
  Status ReplaceWorkers(const std::vector<std::string>& flags);

  // What one call of RestartExited did.
  struct RestartReport {
    std::vector<std::string> messages;  // A line about each daemon that was restarted.
    Status failure;  // Why a daemon could not be restarted. The next call tries again.
  };
  // Restarts the daemons that have exited, and rewrites run.json.
  RestartReport RestartExited();
  // Returns whether any worker's process is running.
  bool HasLiveWorker();
  // Returns whether the coordinator's process is running.
  bool HasLiveCoordinator() { return supervisor_.IsRunning(kCoordinator); }

 private:
  // The coordinator's index in `daemons_` and `supervisor_`. The workers follow.
  static constexpr size_t kCoordinator = 0;

  struct Daemon {
    std::string name;
    std::string program;
    std::vector<std::string> flags;
    std::string metrics;
  };

  std::vector<std::string> FlagsOfWorker(size_t index, std::vector<std::string> flags) const;

  LocalCluster(Path folder, File lock) : folder_(std::move(folder)), lock_(std::move(lock)) {}
  Status Add(Daemon daemon);
  // Starts daemon number `index`, and returns once the daemon is ready.
  StatusOr<Process> Launch(size_t index, bool is_retry);
  Status WriteRunFile() const;

  const Path folder_;
  const File lock_;
  Address address_{"127.0.0.1", 0};
  std::string page_;
  std::vector<Daemon> daemons_;
  std::vector<ListedWorker> script_workers_;
  Supervisor supervisor_;
};

}  // namespace halfstep::cli
