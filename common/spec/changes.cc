#include "common/spec/changes.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>

#include "common/spec/json.h"
#include "common/spec/spec.h"

namespace halfstep {
namespace {

// These decide which tensors a checkpoint holds, or which samples its cursor has passed. The text
// is checked by its tokens when the job starts, so that files may move.
constexpr std::array kFixedKeys = {"seed:", "data.sequence_length:", "optimizer.kind:"};

using Values = std::map<std::string, std::array<std::string, 2>>;

void Flatten(const Json& json, const std::string& prefix, int side, Values& values) {
  for (const auto& [key, value] : json.items()) {
    if (value.is_object()) {
      Flatten(value, prefix + key + ".", side, values);
    } else {
      values.try_emplace(prefix + key, Values::mapped_type{"unset", "unset"}).first->second[side] =
          Dump(value);
    }
  }
}

}  // namespace

std::vector<std::string> ListChanges(const v1::JobSpec& before, const v1::JobSpec& after) {
  Values values;
  Flatten(ToJson(before), "", 0, values);
  Flatten(ToJson(after), "", 1, values);
  std::vector<std::string> changes;
  for (const auto& [key, sides] : values) {
    if (sides[0] != sides[1])
      changes.push_back(fmt::format("{}: {} -> {}", key, sides[0], sides[1]));
  }
  return changes;
}

bool ChangesModel(const std::string& change) {
  return change.starts_with("model.") && !change.starts_with("model.recompute:");
}

StatusOr<v1::JobSpec> CarryOn(const v1::JobSpec& before, v1::JobSpec after, int64_t step) {
  if (!after.data().has_sequence_length() && before.data().has_sequence_length()) {
    after.mutable_data()->set_sequence_length(before.data().sequence_length());
  }
  if (!after.batch().has_micro_size() && before.batch().has_micro_size() &&
      after.batch().size() == before.batch().size()) {
    after.mutable_batch()->set_micro_size(before.batch().micro_size());
  }
  // As when the job turned it on for itself, to fit.
  if (!after.model().has_recompute() && before.model().recompute())
    after.mutable_model()->set_recompute(true);
  // With those two known, the rest does not depend on the workers.
  if (after.batch().has_micro_size() && after.data().has_sequence_length())
    FinishSpec(after.data().sequence_length(), /*workers=*/1, /*tokens_per_pass=*/1, after);
  // SGD without momentum has no velocities to save or to load.
  const bool gains_momentum =
      before.optimizer().momentum() == 0 && after.optimizer().momentum() > 0;
  std::vector<std::string> refused;
  std::vector<std::string> allowed;
  for (const std::string& change : ListChanges(before, after)) {
    const bool fixed =
        ChangesModel(change) ||
        std::ranges::any_of(kFixedKeys, [&](const char* key) { return change.starts_with(key); }) ||
        (change.starts_with("optimizer.momentum:") && gains_momentum) ||
        (change.starts_with("batch.size:") && after.has_epochs()) ||
        (change.starts_with("steps:") && after.has_steps() && after.steps() < step);
    (fixed ? refused : allowed).push_back(change);
  }
  if (refused.empty()) return after;
  return Invalid(
      "the checkpoint at step {} cannot carry on with {}; undo that, or use a new folder{}", step,
      fmt::join(refused, ", "),
      allowed.empty() ? ""
                      : fmt::format(" (these changes are fine: {})", fmt::join(allowed, ", ")));
}

}  // namespace halfstep
