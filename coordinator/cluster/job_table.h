#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "coordinator/cluster/owner_limits.h"
#include "coordinator/job/job.h"

namespace halfstep::coordinator {

// A submission or a resume is refused while this many jobs are queued, running or paused.
inline constexpr size_t kMaxLiveJobs = 1000;

// Owns a coordinator's jobs, and finds them by their id, name, folder or idempotency key.
//
// Invariants: no two jobs share a number, a folder or a key. The queue has exactly the jobs that
// have not ended, in the order of their submission. A Job stays at its address until it is removed.
class JobTable {
 public:
  // `tag` ends the names of new jobs' folders, and tells them from those of any other coordinator
  // on the volume.
  JobTable(Sandbox sandbox, std::string tag, OwnerLimits limits)
      : sandbox_(std::move(sandbox)), tag_(std::move(tag)), limits_(std::move(limits)) {}
  // An error that names the invariant, if one of the table or of a job is broken.
  Status CheckInvariants() const;

  // Where jobs may read and write.
  const Sandbox& sandbox() const { return sandbox_; }
  const OwnerLimits& limits() const { return limits_; }
  // The job with this id, or else the newest of this name, among those of `owner` if there is one.
  // After "id:", by id alone. The pointer is good until the job is removed.
  StatusOr<const v1::Job*> Get(const std::string& name, const std::string& owner = "") const;
  // As Get, for the Job itself. Refuses one that `caller` may not change.
  StatusOr<Job*> Find(const std::string& name, const Caller& caller);
  // The job with this id, or null.
  Job* FindById(const std::string& id);
  // For a command that ends or removes a job: refuses a name that could also mean another than the
  // one that Find gives. With `live_only`, jobs that have ended are not counted as others.
  Status CheckUnambiguous(const std::string& name, const Caller& caller, bool live_only) const;
  // Refuses one more live job, if there are kMaxLiveJobs.
  Status CheckRoom() const;

  // The jobs that have not ended, oldest first.
  std::vector<Job*> Queue();
  std::vector<const Job*> Queue() const;
  // The API's view of those.
  std::vector<const v1::Job*> LiveJobs() const;
  // The API's view of all jobs, oldest first.
  std::vector<const v1::Job*> AllJobs() const;
  // The id of the job that has each worker as a member.
  std::map<WorkerId, std::string> Employers() const;
  // One page of the jobs, newest first.
  StatusOr<v1::ListJobsResponse> List(const v1::ListJobsRequest& request) const;

  // Takes in a stored job. Returns null if its record says only that it was deleted.
  Job* Restore(const store::v1::JobRecord& record,
               const worker::v1::ProgressRecord& progress_record);
  // Checks a submission, and adds its job. If its owner has used its idempotency key for the same
  // request before, returns that job instead, and sets `is_new` to false.
  StatusOr<Job*> Submit(const v1::SubmitJobRequest& request, const Context& context, bool& is_new);
  // Moves a job into or out of the queue, as its state asks. Returns whether it has just left.
  bool UpdateQueue(const Job& job);
  // Forgets a job that has ended. Returns the record that is to stand in its place in the store.
  store::v1::JobRecord Remove(const Job& job);

 private:
  StatusOr<int64_t> NumberOf(const std::string& name, const std::string& owner) const;
  StatusOr<std::string> ChooseFolder(const std::string& wanted, const v1::Job& job) const;

  const Sandbox sandbox_;
  const std::string tag_;
  const OwnerLimits limits_;
  std::map<int64_t, Job> jobs_;
  int64_t last_number_ = 0;
  std::set<int64_t> live_;
  std::map<std::string, int64_t> by_id_;
  std::map<std::pair<std::string, std::string>, int64_t> by_key_;  // With the owner.
  std::map<std::string, int64_t> by_folder_;
};

}  // namespace halfstep::coordinator
