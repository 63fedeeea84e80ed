#pragma once

#include <csignal>
#include <functional>
#include <string>
#include <vector>

#include "cli/local/local_cluster.h"
#include "cli/local/log_relay.h"
#include "halfstep/v1/job.pb.h"

namespace halfstep::cli {

// How to run a script.
struct ScriptOptions {
  std::string script;
  std::vector<std::string> arguments;
  int count = 1;
  int threads = 0;  // For each process; 0 for an equal share of the cores.
  std::string device = "auto";
  // If it is set, the script is already running and has started this program, and this is the
  // mailbox that it has made.
  std::string mailbox;
};

// The processes of a Python script that are a LocalCluster's workers. Use it only from the main
// thread. The two sides talk through JSON files in a mailbox folder, and
// python/halfstep/worker/launch.py is the other side:
//
//   NAME.launch   to a worker: its name, the coordinator's address, its device and its threads
//   NAME.ready    from a worker that has called `fit` or `train`: its job and its metrics address
//   outcome       to all: how the job ended. A worker stays until it has this, so one that exits
//                 sooner is started again.
class ScriptWorkers {
 public:
  // Takes a line that a script has printed.
  using Printer = std::function<void(const std::string& line)>;

  // `cluster` must outlive this. The processes end with this object.
  ScriptWorkers(LocalCluster& cluster, ScriptOptions options, Printer print);
  ~ScriptWorkers() { supervisor_.SignalAll(SIGKILL); }
  ScriptWorkers(const ScriptWorkers&) = delete;
  ScriptWorkers& operator=(const ScriptWorkers&) = delete;

  // Starts the processes, and waits for as long as they take to get ready. Returns the job that the
  // script describes, as the text of a job file. Returns kCancelled after a stop signal.
  StatusOr<std::string> Start();
  // Prints what the script has, and starts the processes again that have exited.
  LocalCluster::RestartReport RestartExited();
  // Returns whether any process is running.
  bool AnyIsRunning() { return !options_.mailbox.empty() || supervisor_.AnyIsRunning(); }
  // Tells the script the `outcome` of `job`, and waits while it does whatever follows training.
  // Returns `outcome`, or else the script's own failure.
  Status Finish(const Status& outcome, const v1::Job& job);

 private:
  struct Worker {
    std::string name;
    LogRelay log;
    std::string metrics;
    bool ready = false;
    int failed_starts = 0;  // In a row.
  };

  Path Mail(const std::string& name) const { return mailbox_ / name; }
  Status WriteLaunchFile(const Worker& worker) const;
  StatusOr<Process> Launch(size_t index);
  // Prints the logs' new lines, and reads the files of the workers that have become ready.
  Status Collect();
  Status Publish();
  Status ExplainEarlyExit(size_t index, int wait_status) const;

  LocalCluster& cluster_;
  const ScriptOptions options_;
  const Printer print_;
  const Path mailbox_;
  std::vector<Worker> workers_;
  std::string job_text_;
  Supervisor supervisor_;
};

}  // namespace halfstep::cli
