#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/process/address.h"
#include "common/process/process.h"

namespace halfstep::cli {

// The daemons of one run folder, on free loopback ports. They end with it. For the main thread.
class LocalCluster {
 public:
  // Locks the folder against another run, and starts the coordinator with it as its volume. Refuses
  // a new folder in which someone's files have the names that a run uses.
  static StatusOr<std::unique_ptr<LocalCluster>> Start(const Path& folder);

  ~LocalCluster();

  const Address& address() const { return address_; }

  // Starts the workers, and writes run.json.
  Status AddWorkers(int count, const std::vector<std::string>& flags);

  struct Revival {
    std::vector<std::string> news;  // A line about each daemon that was restarted.
    Status failure;                 // Of one that could not be. The next call tries again.
  };
  // Restarts the daemons that have died.
  Revival Revive();
  bool has_live_worker();
  bool has_live_coordinator() { return !coordinator_.process->Poll(); }

 private:
  struct Daemon {
    std::string name;
    std::string program;
    std::vector<std::string> flags;
    std::optional<Process> process;
    std::string metrics;
  };

  LocalCluster(Path folder, File lock) : folder_(std::move(folder)), lock_(std::move(lock)) {}
  // Returns once it is ready.
  Status Launch(Daemon& daemon);
  Status WriteRunFile() const;

  const Path folder_;
  const File lock_;
  Address address_{"127.0.0.1", 0};
  Daemon coordinator_;
  std::vector<Daemon> workers_;
};

}  // namespace halfstep::cli
