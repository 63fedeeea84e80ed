// The commands of `halfstep`, one function each.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/connection.h"
#include "common/process/command_line.h"

namespace halfstep::cli {

// Everything that the command line may say. Each command reads its own part.
struct Arguments {
  std::string coordinator;
  Credentials credentials = CredentialsFromEnvironment();
  bool json = false;
  std::string job;  // An id or a name, or else a path.
  std::vector<std::string> overrides;
  std::string idempotency_key;
  bool watch = false;
  bool skip_checkpoint = false;
  bool no_wait = false;
  std::optional<int64_t> from_step;
  std::string cordon;
  std::string uncordon;
  std::vector<std::string> paths;
  bool recursive = false;
  int doctor_workers = 0;

  std::string folder;
  int workers = 1;
  int threads = 0;
  std::string device = "auto";

  std::string checkpoint;
  double atol = 1e-2;
  double rtol = 1e-2;
  std::vector<std::string> recipes;
  std::vector<int> batch_sizes;
  std::vector<int> lengths;
  double seconds = 2;
  bool profile = false;

  std::vector<std::string> prompts;
  std::string input;
  std::optional<int> tokens;
  std::optional<double> temperature;
  std::optional<int> top_k;
  bool chat = false;

  bool dry_run = false;
  int plan_workers = 0;
  int64_t gpu_bytes = 0;
  int64_t cpu_bytes = 0;
};

Status Submit(Connection& connection, const Arguments& arguments);
Status List(Connection& connection, const Arguments& arguments);
Status ShowStatus(Connection& connection, const Arguments& arguments);
Status Watch(Connection& connection, const Arguments& arguments);
Status History(Connection& connection, const Arguments& arguments);

Status Workers(Connection& connection, const Arguments& arguments);
Status Explain(Connection& connection, const Arguments& arguments);

// Prints a job that was just queued, and follows it if asked to.
Status Announce(Connection& connection, v1::Job job, int64_t after_index,
                const Arguments& arguments);

// Those that change a job's course. They wait until it has been changed.
Status Cancel(Connection& connection, const Arguments& arguments);
Status Pause(Connection& connection, const Arguments& arguments);
Status Checkpoint(Connection& connection, const Arguments& arguments);
Status Export(Connection& connection, const Arguments& arguments);
Status Set(Connection& connection, const Arguments& arguments);
Status Resume(Connection& connection, const Arguments& arguments);

Status Delete(Connection& connection, const Arguments& arguments);

// The volume's files.
Status Copy(Connection& connection, const Arguments& arguments);
Status ListVolume(Connection& connection, const Arguments& arguments);
Status RemoveFromVolume(Connection& connection, const Arguments& arguments);
Status DownloadModel(Connection& connection, const v1::Job& job, const std::string& to);
// Refuses data that only this machine has, and says how to upload it.
Status CheckDataIsOnVolume(Connection& connection, const Path& job_file, const v1::JobSpec& spec);

// Of a run folder, or its history.jsonl.
Status ExplainFolder(const Arguments& arguments);

// These use a worker of `cluster`, or start one on this machine if that is null.
Status Verify(Connection* cluster, const Arguments& arguments);
Status Bench(Connection* cluster, const Arguments& arguments);
Status Generate(Connection* cluster, const Arguments& arguments);
Status ShowPlan(Connection* cluster, const Arguments& arguments);

// Becomes `halfstep-worker --doctor`, and so returns only an error.
Status Doctor(const Arguments& arguments);
Status ExamineCluster(Connection& connection, const Arguments& arguments);

// Trains on this machine, with daemons of its own. kCancelled if a signal stopped it.
Status Run(const Arguments& arguments);

}  // namespace halfstep::cli
