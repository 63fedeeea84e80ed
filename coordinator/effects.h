// What the core asks its shell to do. The core has no threads, clock, files or sockets: each call
// takes the time and an event, and leaves effects, which the shell carries out in order. So
// whatever is saved before a Send is on disk before a worker hears of it.
#pragma once

#include <absl/time/time.h>

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "common/spec/remotes.h"
#include "common/storage/folder.h"
#include "coordinator/caller.h"
#include "halfstep/store/v1/job_record.pb.h"
#include "halfstep/worker/v1/messages.pb.h"

namespace halfstep::coordinator {

// One connection of a worker. A worker that reconnects gets a new one.
using WorkerId = int64_t;

struct Send {
  std::vector<WorkerId> to;
  worker::v1::ConnectResponse message;
};

// Ends a worker's stream, after what was sent on it. The core has already forgotten the worker.
struct Dismiss {
  WorkerId worker = 0;
  Status why;
};

// Durably, with the events before it. The history of one that is deleted goes.
struct SaveJob {
  store::v1::JobRecord record;
};

// Need not be durable, nor come before a later Send.
struct AppendEvent {
  std::string job_id;
  v1::Event event;
};

// Need not be durable. It is stored together with the events of the same call, or not at all.
struct SaveProgress {
  std::string job_id;
  worker::v1::ProgressRecord progress_record;
};

// Durably.
struct SaveCordons {
  store::v1::Cordons cordons;
};

// Creates the folder, clears its staging area and reads its manifests. Answered by
// Cluster::OnFolderOpened.
struct OpenFolder {
  std::string job_id;
  JobFolder folder;
  // So a model there, unless a checkpoint comes with it, is someone else's.
  bool first_start = false;
  std::optional<int64_t> last_step;  // The checkpoints after it are set aside first.
  // Set if the job went back of its own accord. Only this many of the checkpoints that it has ever
  // set aside in that way stay.
  std::optional<int> max_undone;
  bool tentative = false;  // The later checkpoints are only left out.
  // The pretrained model, if the job freezes some of it. Its export must not replace that.
  std::optional<Path> frozen_base;
  bool is_opening = false;  // The job has not loaded since it was submitted or resumed.
  // If the folder has no checkpoint, the archive may have ones that the job must go on from.
  bool may_be_archived = false;
  std::map<int64_t, int64_t> undone;       // As in Setbacks.
  std::vector<RemoteInput> remote_inputs;  // To be copied first, unless they are there.
};

// The checkpoints in a job's folder by step, each with its manifest or why that cannot be read.
using FoundCheckpoints = std::map<int64_t, StatusOr<store::v1::Manifest>>;

// The answer to an OpenFolder.
struct FolderContents {
  FoundCheckpoints checkpoints;
  int64_t free_bytes = INT64_MAX;
  bool has_model = false;
};

// Durably moves a staged checkpoint into place whole, with its manifest. A model has none, and its
// files join whatever else people have put beside them. What else is staged is left over from tasks
// that were cut short, and goes. Answered by Cluster::OnCommitted.
struct Commit {
  std::string job_id;
  Path staging;
  Path destination;
  std::optional<store::v1::Manifest> manifest;
  bool sets_aside = false;  // The checkpoint takes the first free name after `destination`.
  std::vector<v1::ExportedFile> exported_files;  // Of a model: what the job's exports have written.
  // Of a model: where its PEFT adapter goes, and what the job's exports have written there.
  Path adapter_destination;
  std::vector<v1::ExportedFile> adapter_files;
};

// Moves a folder aside, so that it is never seen half deleted, and then deletes it unless `keep`.
// One that is kept replaces no other.
struct Retire {
  Path from;
  Path to;
  bool keep = false;
};

// What an attempt cost, which is for the metrics and would only swell the history.
struct StepMetrics {
  std::string job_id;
  worker::v1::StepTimings timings;  // Its seconds are the ranks' mean, and the rest their sum.
  std::string straggler;            // The worker whose own passes took longest,
  double lag_seconds = 0;           // and by how much, against the median.
  bool applied = false;
};

using Effect = std::variant<Send, Dismiss, SaveJob, AppendEvent, SaveProgress, SaveCordons,
                            OpenFolder, Commit, Retire, StepMetrics>;

// What the effects of earlier runs of the coordinator have left.
struct SavedState {
  std::vector<store::v1::JobRecord>
      jobs;  // In the order of submission, and as far on as their histories.
  std::map<std::string, worker::v1::ProgressRecord> progress_records;  // By job.
  store::v1::Cordons cordons;
};

struct Context {
  absl::Time now;
  Caller caller;  // Of a command.
  std::vector<Effect> effects;
};

}  // namespace halfstep::coordinator
