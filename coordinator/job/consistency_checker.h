#pragma once

#include <cstdint>
#include <vector>

#include "coordinator/job/digest_vote.h"
#include "coordinator/job/membership.h"

namespace halfstep::coordinator {

// A job fails after more rollbacks than this for replicas that differ, with no checkpoint between.
inline constexpr int kMaxDivergences = 3;
// Updates check only what they write, so frozen weights are compared at this interval.
inline constexpr int64_t kFrozenCompareSteps = 100;

// Owns what a job knows of whether its replicas are equal, and when they must next be compared.
class ConsistencyChecker {
 public:
  // The result of a comparison.
  struct Finding {
    DigestVote vote;
    std::vector<uint64_t>
        later_digests;  // The agreed digests of the state's parts after the first.
    std::optional<v1::DivergenceEvent> divergence;  // Set if the replicas differ.
  };

  // Takes its part of a stored or a new record.
  explicit ConsistencyChecker(const store::v1::JobRecord& record)
      : divergences_(record.setbacks().divergences()) {}
  // Overwrites its part of `record`.
  void WriteTo(store::v1::JobRecord& record) const {
    record.mutable_setbacks()->set_divergences(divergences_);
  }

  // The last step at which the replicas were found equal.
  int64_t compared_step() const { return compared_step_; }
  // Whether digests are to be compared before the next attempt. A job that `has_frozen_weights`
  // compares them now and then even if every update is checked.
  bool ComparisonDue(const v1::JobSpec& spec, const worker::v1::ProgressRecord& record,
                     bool has_frozen_weights) const;

  // Compares the checksums of the ranks' last updates, which any report may carry. `members` are in
  // the order of their ranks.
  Finding CheckUpdates(Reports reports, const std::vector<Member>& members, int64_t step);
  // Compares the ranks' digests of their whole state with each other and with those in `record`.
  Finding CheckDigests(Reports reports, const std::vector<Member>& members,
                       const worker::v1::ProgressRecord& record);
  // Says whether the last attempt had a fault that one bad replica could explain.
  void SetSuspicious(bool suspicious) { suspicious_ = suspicious; }

  // Counts a rollback for replicas that differ. Returns whether there have been too many.
  bool CountDivergence() { return ++divergences_ > kMaxDivergences; }
  // Starts that count again, after a checkpoint or a resume.
  void ForgiveDivergences() { divergences_ = 0; }

 private:
  int32_t divergences_;
  int64_t compared_step_ = 0;
  bool suspicious_ = false;
};

}  // namespace halfstep::coordinator
