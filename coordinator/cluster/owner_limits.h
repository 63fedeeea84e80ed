#pragma once

#include <map>
#include <optional>
#include <string>

#include "common/status.h"
#include "halfstep/v1/job_spec.pb.h"

namespace halfstep::coordinator {

// What the operator allows each named submitter. In both maps the name "*" stands for every owner
// who has no entry. A job without an owner has no limit.
struct OwnerLimits {
  std::map<std::string, int> workers;  // Of the pool, over all of an owner's jobs.
  std::map<std::string, int> priority;

  std::optional<int> WorkersOf(const std::string& owner) const { return Find(workers, owner); }
  std::optional<int> PriorityOf(const std::string& owner) const { return Find(priority, owner); }

  // Refuses a resolved `spec` that asks for more than `owner` may have. A job that brings its own
  // workers takes nothing from the pool.
  Status Check(const std::string& owner, const v1::JobSpec& spec, bool has_own_workers) const {
    if (has_own_workers) return OkStatus();
    if (const std::optional<int> most = PriorityOf(owner); most && spec.priority() > *most)
      return Invalid("priority is {}, but the limit for {} is {}; lower it", spec.priority(), owner,
                     *most);
    if (const std::optional<int> most = WorkersOf(owner); most && spec.workers().min() > *most)
      return Invalid("workers.min is {}, but the limit for {} is {}; lower it",
                     spec.workers().min(), owner, *most);
    return OkStatus();
  }

 private:
  static std::optional<int> Find(const std::map<std::string, int>& limits,
                                 const std::string& owner) {
    const auto found = limits.find(limits.contains(owner) ? owner : "*");
    return owner.empty() || found == limits.end() ? std::nullopt : std::optional(found->second);
  }
};

}  // namespace halfstep::coordinator
