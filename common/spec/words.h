// The short names of enum values: JOB_STATE_RUNNING is "running".
#pragma once

#include <google/protobuf/descriptor.h>

#include <string>

#include "common/text.h"
#include "halfstep/v1/history.pb.h"

namespace halfstep {

// Returns the short name of value `number` of the enum `type`, or "unknown".
inline std::string WordFor(const google::protobuf::EnumDescriptor& type, int number) {
  const google::protobuf::EnumValueDescriptor* value = type.FindValueByNumber(number);
  if (value == nullptr) return "unknown";
  // Every value has the prefix of the first, which ends in UNSPECIFIED.
  return Lowercase(value->name().substr(type.value(0)->name().rfind('_') + 1));
}

// Returns the short name of `value`: JOB_STATE_RUNNING is "running".
template <typename Enum>
std::string WordFor(Enum value) {
  return WordFor(*google::protobuf::GetEnumDescriptor<Enum>(), value);
}

// Names a job by its id alone, even if another job has that id for a name.
inline constexpr std::string_view kIdPrefix = "id:";
// Returns a reference to the job `id` that no job's name can match.
inline std::string ById(const std::string& id) { return std::string(kIdPrefix) + id; }

// Returns whether a job in `state` has succeeded, failed or been cancelled.
inline bool HasEnded(v1::JobState state) {
  return state == v1::JOB_STATE_SUCCEEDED || state == v1::JOB_STATE_FAILED ||
         state == v1::JOB_STATE_CANCELLED;
}

// Returns whether a job in `state` does nothing until it is resumed.
inline bool HasStopped(v1::JobState state) {
  return HasEnded(state) || state == v1::JOB_STATE_PAUSED;
}

}  // namespace halfstep
