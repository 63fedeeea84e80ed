// The differences between two specs of a job, and which of them the job can carry on through.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/status.h"
#include "halfstep/v1/job_spec.pb.h"

namespace halfstep {

// What it takes to change a key of a job. Each value asks for more than the one before.
enum class ChangeNeeds : uint8_t {
  kNothing,   // `halfstep set` can change it while the job runs.
  kResume,    // The job must stop, and be resumed with the new value.
  kRestart,   // No checkpoint can carry on through it.
  kNewModel,  // It makes another model, so a checkpoint cannot even be loaded.
};

// One key that differs between two specs.
struct FieldChange {
  std::string key;     // With dots, as in "optimizer.lr".
  std::string before;  // As JSON, or "unset".
  std::string after;   // As JSON, or "unset".
  ChangeNeeds needs = ChangeNeeds::kNothing;

  // For people: "optimizer.lr: 0.001 -> 0.0005".
  std::string Text() const;
};

// The keys that differ, in alphabetical order.
std::vector<FieldChange> ListChanges(const v1::JobSpec& before, const v1::JobSpec& after);
// The Text of each of ListChanges.
std::vector<std::string> DescribeChanges(const v1::JobSpec& before, const v1::JobSpec& after);

// The spec with which a job goes on from a checkpoint that `before` wrote at `step`: `after`, with
// the choices of the first start where it leaves them open. Refuses a change that the checkpoint
// cannot carry on through. Both specs are resolved.
StatusOr<v1::JobSpec> CarryOn(const v1::JobSpec& before, v1::JobSpec after, int64_t step);

// Whether early stopping under one spec can go on from a best score that was reached under the
// other.
bool StopsAlike(const v1::JobSpec& one, const v1::JobSpec& other);

}  // namespace halfstep
