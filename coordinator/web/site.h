#pragma once

#include <memory>
#include <string>
#include <vector>

#include "common/status.h"
#include "common/storage/folder.h"
#include "coordinator/caller.h"
#include "halfstep/v1/job_service.pb.h"

namespace halfstep::coordinator {

// The jobs and the workers at one moment.
struct Overview {
  std::vector<std::shared_ptr<const v1::Job>> jobs;  // Oldest first.
  v1::ListWorkersResponse workers;
};

// What the page can do to a job.
enum class PageCommand : uint8_t { kPause, kResume, kCheckpoint, kCancel };

// What the page shows: a cluster, or some run folders. Any thread may call.
class Site {
 public:
  virtual ~Site() = default;

  // Whether there are workers, and jobs take commands.
  virtual bool is_cluster() const = 0;
  // Returns an overview that is at most about a second old.
  virtual std::shared_ptr<const Overview> Look() = 0;
  virtual JobFolder FolderOf(const v1::Job& job) const = 0;
  // Returns the command that would start `job` again, as RunReport takes it.
  virtual std::string ResumeCommand(const v1::Job& job) const = 0;
  // Gives `command` to the job `job_id`, with the errors of JobService.
  virtual Status Order(const Caller& caller, const std::string& job_id, PageCommand command) = 0;
};

}  // namespace halfstep::coordinator
