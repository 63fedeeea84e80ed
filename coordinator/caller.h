#pragma once

#include <cstdint>
#include <string>

namespace halfstep::coordinator {

// What a token allows its holder to do.
enum class Role : uint8_t { kViewer, kSubmitter, kWorker };

// Who has made a call.
struct Caller {
  Role role = Role::kSubmitter;
  // For histories and logs: a named submitter, a role, or without tokens an account. Empty if the
  // coordinator acts by itself.
  std::string name;
  // Set for a named submitter, who may change only the jobs that have this owner.
  std::string owner;

  // Whether the caller may change a job of `job_owner`.
  bool MayChange(const std::string& job_owner) const {
    return role == Role::kSubmitter && (owner.empty() || owner == job_owner);
  }
};

}  // namespace halfstep::coordinator
