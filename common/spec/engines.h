// The two engines that run job files, and the keys that only one of them has.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "common/status.h"
#include "halfstep/v1/job_spec.pb.h"

namespace halfstep {

inline constexpr const char* kNativeEngine = "native";
inline constexpr const char* kTransformersEngine = "transformers";

// An engine's name, with the reason that a job has that engine.
struct EngineChoice {
  std::string engine;
  std::string reason;
};

// Returns the choice for a job that the native engine has refused as unsupported, saying `why`.
inline EngineChoice AfterRefusal(const std::string& why) {
  return {kTransformersEngine, "the native engine cannot do it: " + why};
}

// Checks `engine`, `task` and `preference`, and fills in their defaults. Keeps the first error in
// `status`.
void ResolveEngine(v1::JobSpec& spec, Status& status);

// Of a resolved job: returns a setting that `engine` does not have, if the job has one.
std::optional<std::string> FindSettingBeyond(std::string_view engine, const v1::JobSpec& spec);
// Refuses a resolved job if the engine that it names, or every engine, lacks one of its settings.
Status CheckEngineHasSettings(const v1::JobSpec& spec);

// Returns the engine that the keys of a resolved job call for. Returns nullopt if that depends on
// the model and the data, which only a worker can read.
std::optional<EngineChoice> EngineByKeys(const v1::JobSpec& spec);

}  // namespace halfstep
