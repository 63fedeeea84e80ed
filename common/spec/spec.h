// The defaults and limits of a job.
#pragma once

#include "common/spec/inputs.h"
#include "common/spec/parallel_rank.h"
#include "common/status.h"
#include "halfstep/v1/job_spec.pb.h"

namespace halfstep {

inline constexpr int64_t kMaxSpecBytes = 1 << 20;
inline constexpr int kMaxWorkers = 4096;
inline constexpr int kMaxPriority = 1000;
inline constexpr int kLongestSequence = 1 << 20;
// Large enough that a collective's latency does not show, and small enough to leave little for
// after the backward pass.
inline constexpr int64_t kDefaultBucketBytes = 4 << 20;
inline constexpr int64_t kDefaultCompareSteps = 1;
// The default of workers.audit_every_steps, at which spot checks take at most half a percent of the
// time.
inline constexpr int64_t kDefaultAuditSteps = 200;
// The default of spikes.patience.
inline constexpr int64_t kDefaultSpikePatience = 50;
inline constexpr double kDefaultStallSeconds = 300;

// Checks all that can be checked without the model's code or the data, and fills in the defaults.
// Resolving a resolved spec changes nothing.
StatusOr<v1::JobSpec> ResolveSpec(v1::JobSpec spec);
// As ResolveSpec, for a probe, which needs only a model.
StatusOr<v1::JobSpec> ResolveProbeSpec(v1::JobSpec spec);

// Of a resolved job: whether it sums gradients as integers, in which order does not matter.
bool SumsExactly(const v1::JobSpec& spec);

// Of a resolved job: whether each update computes checksums of the state that it reads and writes.
inline bool ChecksEveryUpdate(const v1::JobSpec& spec) {
  return spec.workers().compare_every_steps() == 1;
}

// Whether a job has validation data.
inline bool Validates(const v1::JobSpec& spec) {
  return !spec.data().valid().empty() || spec.data().has_valid_fraction() ||
         spec.script().has_valid_set();
}

// The steps of the warm-up, in a job that has `total_steps`.
int64_t WarmupSteps(const v1::JobSpec& spec, int64_t total_steps);

// How many micro-batches keep this many workers busy.
int64_t SharesOfBatch(const v1::JobSpec& spec, int64_t workers);

// The validation metric by which a job stops early.
inline std::string StoppingMetric(const v1::JobSpec& spec) {
  return spec.validate().metric().empty() ? "loss" : spec.validate().metric();
}
// Whether that metric is the loss.
inline bool StopsByLoss(const v1::JobSpec& spec) { return StoppingMetric(spec) == "loss"; }
// Of a resolved job: whether that metric is better when lower.
bool StopsAtMinimum(const v1::JobSpec& spec);

// Fills in the defaults that depend on the workers: a micro-batch of at most `samples_per_pass`
// that is small enough for every worker to have work, and fairseq's window.
void FinishSpec(int64_t workers, int64_t samples_per_pass, v1::JobSpec& spec);

// Refuses a resolved job that could never start with the number that --workers gives.
Status CheckEnoughWorkers(const v1::JobSpec& spec, int workers);

}  // namespace halfstep
