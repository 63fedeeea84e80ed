#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "coordinator/effects.h"
#include "halfstep/v1/job_service.pb.h"

namespace halfstep::coordinator {

// A worker can serve a job only if these two give the same for them.
inline std::optional<std::string_view> DedicatedFolderOf(const v1::Worker& worker) {
  if (!worker.has_job_folder()) return std::nullopt;
  return worker.job_folder();
}
inline std::optional<std::string_view> DedicatedFolderOf(const v1::Job& job) {
  if (!job.has_own_workers()) return std::nullopt;
  return job.folder();
}

// Owns the workers that are connected, the job that each works for, and the list of cordons.
//
// Invariant: a worker is marked as cordoned exactly if a cordon has its name or its device.
class WorkerRegistry {
 public:
  explicit WorkerRegistry(store::v1::Cordons cordons) : cordons_(std::move(cordons)) {}
  // An error that names the invariant, if one is broken.
  Status CheckInvariants() const;

  // The workers, in the order in which they connected. `job_id` is empty for one that no job has.
  const std::map<WorkerId, v1::Worker>& workers() const { return workers_; }
  // The cordons, as they are stored.
  const store::v1::Cordons& cordons() const { return cordons_; }

  // Admits a worker, or says why not: it speaks another protocol, or too many are connected.
  Status Add(WorkerId id, const worker::v1::Hello& hello);
  // Whether another connected worker has the same name.
  bool HasNamesake(WorkerId id) const;
  // Forgets a worker, and returns what it was.
  v1::Worker Remove(WorkerId id);
  // Notes which job a worker works for. An empty `job_id` frees it.
  void Assign(WorkerId id, const std::string& job_id) { workers_.at(id).set_job_id(job_id); }
  // Notes a message from a worker. Returns whether it is the first to say that the worker is
  // draining.
  bool OnMessage(WorkerId id, const worker::v1::ConnectRequest& message);
  // Lets time pass. Returns the workers that have now been silent for longer than `timeout`.
  std::vector<WorkerId> OnTick(absl::Duration elapsed, absl::Duration timeout);
  // How long a worker has been silent.
  absl::Duration SilenceOf(WorkerId id) const { return silences_.at(id); }
  // Adds or lifts a cordon. Returns the workers that were not cordoned and now are.
  StatusOr<std::vector<WorkerId>> Cordon(const v1::CordonWorkerRequest& request);

 private:
  bool IsCordoned(const v1::Worker& worker) const;

  store::v1::Cordons cordons_;
  std::map<WorkerId, v1::Worker> workers_;
  std::map<WorkerId, absl::Duration> silences_;
};

}  // namespace halfstep::coordinator
