#include "common/spec/changes.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <tuple>

#include "common/spec/json.h"
#include "common/spec/spec.h"

namespace halfstep {
namespace {

struct ChangeRule {
  std::string_view key;  // One that ends with a dot stands for all the keys of a section.
  ChangeNeeds needs;
  // If it is set, the rule holds only where this does.
  bool (*applies)(const v1::JobSpec& before, const v1::JobSpec& after) = nullptr;
};

// The first rule that fits a key holds. A key that has none needs nothing.
constexpr std::array kChangeRules = {
    ChangeRule{"model.recompute", ChangeNeeds::kNothing},
    // A job file leaves it out, and so do the checkpoints of earlier releases.
    ChangeRule{"model.commit", ChangeNeeds::kResume,
               [](const v1::JobSpec& before, const v1::JobSpec& after) {
                 return !before.model().has_commit() || !after.model().has_commit();
               }},
    ChangeRule{"model.lora.dropout", ChangeNeeds::kNothing},
    ChangeRule{"model.", ChangeNeeds::kNewModel},
    // These decide which tensors a checkpoint holds, or which samples its cursor has passed.
    ChangeRule{"seed", ChangeNeeds::kRestart},
    ChangeRule{"data.sequence_length", ChangeNeeds::kRestart},
    ChangeRule{"optimizer.kind", ChangeNeeds::kRestart},
    ChangeRule{"script.model", ChangeNeeds::kRestart},
    ChangeRule{"script.frozen_weights", ChangeNeeds::kRestart},
    ChangeRule{"script.optimizer", ChangeNeeds::kRestart},
    ChangeRule{"script.train_set", ChangeNeeds::kRestart},
    ChangeRule{"script.", ChangeNeeds::kResume},
    // SGD without momentum has no velocities to save or to load.
    ChangeRule{"optimizer.momentum", ChangeNeeds::kRestart,
               [](const v1::JobSpec& before, const v1::JobSpec& after) {
                 return before.optimizer().momentum() == 0 && after.optimizer().momentum() > 0;
               }},
    ChangeRule{
        "batch.size", ChangeNeeds::kRestart,
        [](const v1::JobSpec& /*before*/, const v1::JobSpec& after) { return after.has_epochs(); }},
    // These can be refused only by a worker. Data is checked by its content, so files may move.
    ChangeRule{"engine", ChangeNeeds::kResume}, ChangeRule{"task", ChangeNeeds::kResume},
    ChangeRule{"data.", ChangeNeeds::kResume}, ChangeRule{"batch.size", ChangeNeeds::kResume},
    ChangeRule{"batch.tokens", ChangeNeeds::kResume}, ChangeRule{"name", ChangeNeeds::kResume}};

ChangeNeeds NeedsOf(const std::string& key, const v1::JobSpec& before, const v1::JobSpec& after) {
  for (const ChangeRule& rule : kChangeRules) {
    if ((rule.key.ends_with('.') ? key.starts_with(rule.key) : key == rule.key) &&
        (rule.applies == nullptr || rule.applies(before, after)))
      return rule.needs;
  }
  return ChangeNeeds::kNothing;
}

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

std::string FieldChange::Text() const { return fmt::format("{}: {} -> {}", key, before, after); }

std::vector<FieldChange> ListChanges(const v1::JobSpec& before, const v1::JobSpec& after) {
  Values values;
  Flatten(ToJson(before), "", 0, values);
  Flatten(ToJson(after), "", 1, values);
  std::vector<FieldChange> changes;
  for (const auto& [key, sides] : values) {
    // A script's checksum of its settings says nothing that their own keys do not.
    if (sides[0] == sides[1] || key == "script.settings") continue;
    if (!std::ranges::is_permutation(sides, std::array{"unset", "[]"}))
      changes.push_back({key, sides[0], sides[1], NeedsOf(key, before, after)});
  }
  return changes;
}

std::vector<std::string> DescribeChanges(const v1::JobSpec& before, const v1::JobSpec& after) {
  std::vector<std::string> texts;
  for (const FieldChange& change : ListChanges(before, after)) {
    // The job has a script's rate as optimizer.lr, which is the key that users know.
    if (change.key != "script.lr") texts.push_back(change.Text());
  }
  return texts;
}

StatusOr<v1::JobSpec> CarryOn(const v1::JobSpec& before, v1::JobSpec after, int64_t step) {
  if (!after.data().has_sequence_length() && before.data().has_sequence_length()) {
    after.mutable_data()->set_sequence_length(before.data().sequence_length());
  }
  if (!after.model().has_commit() && before.model().has_commit())
    after.mutable_model()->set_commit(before.model().commit());
  if (!after.batch().has_micro_size() && before.batch().has_micro_size() &&
      after.batch().size() == before.batch().size()) {
    after.mutable_batch()->set_micro_size(before.batch().micro_size());
  }
  // As when the job turned it on for itself, to fit.
  if (!after.model().has_recompute() && before.model().recompute())
    after.mutable_model()->set_recompute(true);
  // With the micro-batch known, the rest does not depend on the workers.
  if (after.batch().has_micro_size()) FinishSpec(/*workers=*/1, /*samples_per_pass=*/1, after);
  std::vector<std::string> refused;
  std::vector<std::string> allowed;
  for (const FieldChange& change : ListChanges(before, after)) {
    const bool undoes_steps = change.key == "steps" && after.has_steps() && after.steps() < step;
    (change.needs >= ChangeNeeds::kRestart || undoes_steps ? refused : allowed)
        .push_back(change.Text());
  }
  if (refused.empty()) return after;
  return Invalid(
      "the checkpoint at step {} cannot carry on with {}; undo that, or use a new folder{}", step,
      fmt::join(refused, ", "),
      allowed.empty() ? ""
                      : fmt::format(" (these changes are fine: {})", fmt::join(allowed, ", ")));
}

bool StopsAlike(const v1::JobSpec& one, const v1::JobSpec& other) {
  const auto scoring = [](const v1::JobSpec& spec) {
    const v1::ValidateSpec& validate = spec.validate();
    const bool decodes = !StopsByLoss(spec);
    return std::tuple(validate.has_patience(), StoppingMetric(spec), StopsAtMinimum(spec),
                      decodes ? validate.beam_size() : 0, decodes ? validate.length_penalty() : 0);
  };
  return scoring(one) == scoring(other);
}

}  // namespace halfstep
