// Jobs and their events in words, for the commands and the page alike.
#pragma once

#include <string>

#include "common/spec/json.h"
#include "halfstep/v1/job.pb.h"

namespace halfstep {

// Returns the state of `job`, or "pausing" or "cancelling" while it is on its way to one.
std::string StateText(const v1::Job& job);
// Returns the steps that `job` is to take, or 0 if its epochs have yet to be counted.
int64_t TotalSteps(const v1::Job& job);

// Describes `event`, without a final newline.
std::string EventText(const v1::Event& event);
// Returns "scale 65536", or "in fp32" if `attempt` was not in the job's own recipe.
std::string PrecisionText(const v1::AttemptEvent& attempt);
// Names the segments in `statistics` that come closest to underflow and to overflow.
std::string StatisticsText(const v1::StatisticsEvent& statistics);
// Describes the loss and the metrics of `validation`, on one line.
std::string ValidationText(const v1::ValidationEvent& validation);
// Returns a job's time and its shares, as in "2m10s: 96.1% training, 3.9% checkpoints", or nothing
// if it has had none.
std::string GoodputText(const v1::Goodput& goodput);

// Describes what an `archive` has, as in "up to step 500, and the model".
std::string ArchiveText(const v1::ArchiveState& archive);

// Writes `object` as YAML, with `indent` before each line. Scalars and their lists stay JSON, which
// YAML reads too.
std::string YamlText(const Json& object, const std::string& indent = "");

}  // namespace halfstep
