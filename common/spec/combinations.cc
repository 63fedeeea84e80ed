#include "common/spec/combinations.h"

#include "common/spec/policies.h"
#include "common/spec/spec.h"
#include "common/text.h"

namespace halfstep {
namespace {

struct Conflict {
  bool (*holds)(const v1::JobSpec& spec);
  const char* why;
};

const Recipe& RecipeOf(const v1::JobSpec& spec) { return *FindRecipe(spec.precision().recipe()); }
bool Retries(const v1::JobSpec& spec) { return spec.loss_scale().on_overflow() == "retry"; }

constexpr std::array kConflicts = {
    Conflict{[](const v1::JobSpec& spec) { return spec.has_steps() && spec.has_epochs(); },
             "steps and epochs both say how long to train; remove one"},
    Conflict{
        [](const v1::JobSpec& spec) {
          return spec.schedule().warmup_steps() > 0 && spec.schedule().has_warmup_ratio();
        },
        "schedule.warmup_steps and schedule.warmup_ratio both say how long to warm up; remove one"},
    Conflict{[](const v1::JobSpec& spec) {
               return spec.has_steps() && spec.schedule().has_decay_steps() &&
                      WarmupSteps(spec, spec.steps()) + spec.schedule().decay_steps() >
                          spec.steps();
             },
             "the warm-up and schedule.decay_steps come to more than `steps`; shorten one"},
    Conflict{[](const v1::JobSpec& spec) {
               return spec.data().has_valid_fraction() && !spec.data().valid().empty();
             },
             "data.valid and data.valid_fraction both say what to validate on; remove one"},
    Conflict{[](const v1::JobSpec& spec) {
               return !spec.data().valid_targets().empty() && spec.data().valid().empty();
             },
             "data.valid_targets needs a data.valid to go with"},
    Conflict{
        [](const v1::JobSpec& spec) { return spec.validate().has_patience() && !Validates(spec); },
        "validate.patience needs data.valid or data.valid_fraction, or a script's validation set"},
    Conflict{[](const v1::JobSpec& spec) {
               return spec.checkpoint().average_last() > spec.checkpoint().keep();
             },
             "checkpoint.average_last is more than checkpoint.keep; raise that, or leave it out"},
    Conflict{
        [](const v1::JobSpec& spec) { return spec.precision().reduce_check() && IsSplit(spec); },
        "precision.reduce_check needs the whole gradient on each worker; remove it, or "
        "workers.pipeline_stages and workers.shard_optimizer"},
    Conflict{[](const v1::JobSpec& spec) {
               return spec.workers().shard_copies() * StagesOf(spec) > spec.workers().max();
             },
             "workers.shard_copies needs that many workers in each stage; lower it, or raise "
             "workers.max"},
    Conflict{[](const v1::JobSpec& spec) {
               return spec.workers().shard_optimizer() && !ChecksEveryUpdate(spec) &&
                      std::ranges::count(spec.drills(), "corrupt_replica", &v1::Drill::fault) > 0;
             },
             "under workers.shard_optimizer a corrupt_replica drill is found only if "
             "workers.compare_every_steps is 1; set that, or remove the drill"},
    Conflict{[](const v1::JobSpec& spec) {
               return RecipeOf(spec).masters != DType::kF32 &&
                      spec.precision().fp32_warmup_steps() > 0;
             },
             "precision.fp32_warmup_steps needs FP32 masters, which this precision.recipe does not "
             "keep; remove it, or warm up under fp16 and resume"},
    Conflict{[](const v1::JobSpec& spec) {
               const DType gradients = RecipeOf(spec).masters;
               return gradients != DType::kF32 &&
                      FindRow(kWireFormats, spec.precision().reduce())->dtype != gradients;
             },
             "precision.reduce would need a second copy of this precision.recipe's FP16 gradients; "
             "set it to fp16 or leave it out"},
    Conflict{[](const v1::JobSpec& spec) {
               return Retries(spec) &&
                      PolicyOf(spec.loss_scale())->signal == Policy::Signal::kNothing;
             },
             "loss_scale.on_overflow is retry, but a static scale would overflow again; use skip"},
    Conflict{
        [](const v1::JobSpec& spec) { return Retries(spec) && spec.loss_scale().tolerance() > 0; },
        "loss_scale.on_overflow is retry, but loss_scale.tolerance would repeat a batch at the "
        "scale that it overflowed at; remove one"},
};

std::vector<const char*> KeysUnusedBy(const Policy& policy) {
  std::vector<const char*> keys;
  const auto unless = [&](bool used, std::initializer_list<const char*> more) {
    if (!used) keys.insert(keys.end(), more);
  };
  unless(policy.signal != Policy::Signal::kNothing, {"min", "max", "window"});
  unless(policy.signal == Policy::Signal::kOverflows, {"growth_factor", "backoff_factor"});
  unless(policy.signal == Policy::Signal::kPeak, {"margin"});
  unless(policy.patience == Policy::Patience::kTolerance, {"tolerance", "threshold"});
  unless(policy.patience == Policy::Patience::kHysteresis,
         {"hysteresis", "consecutive_hysteresis"});
  return keys;
}

}  // namespace

std::vector<IdleKey> FindIdleKeys(const v1::JobSpec& spec) {
  std::vector<IdleKey> idle;
  const auto note = [&](const google::protobuf::Message& message, IdleKey where,
                        const std::vector<const char*>& keys) {
    for (const char* key : keys) {
      where.key = key;
      if (message.GetReflection()->HasField(message,
                                            message.GetDescriptor()->FindFieldByName(key))) {
        idle.push_back(where);
      }
    }
  };
  const auto chosen = [](const std::string& given, const char* fallback) {
    return given.empty() ? fallback : Lowercase(given);
  };
  if (const std::string kind = chosen(spec.optimizer().kind(), "adamw"); kind == "sgd") {
    note(spec.optimizer(), {"optimizer", "", "kind", kind}, {"beta1", "beta2", "eps"});
  } else {
    note(spec.optimizer(), {"optimizer", "", "kind", kind}, {"momentum"});
  }
  const std::string schedule = chosen(spec.schedule().kind(), "constant");
  if (schedule == "constant") note(spec.schedule(), {"schedule", "", "kind", schedule}, {"min_lr"});
  if (schedule != "wsd") note(spec.schedule(), {"schedule", "", "kind", schedule}, {"decay_steps"});
  if (chosen(spec.spikes().action(), "report") == "ignore")
    note(spec.spikes(), {"spikes", "", "action", "ignore"}, {"patience"});
  if (!spec.validate().has_patience())
    note(spec.validate(), {"validate", "", "patience", "not set"}, {"metric", "goal"});
  if (!spec.workers().shard_optimizer())
    note(spec.workers(), {"workers", "", "shard_optimizer", "false"}, {"shard_copies"});
  const std::string recipe = chosen(spec.precision().recipe(), "fp16");
  if (recipe != kFp32Recipe.name && spec.precision().tf32())
    note(spec.precision(), {"precision", "", "recipe", recipe}, {"tf32"});
  if (recipe == kFp32Recipe.name && spec.precision().fp32_warmup_steps() > 0)
    note(spec.precision(), {"precision", "", "recipe", recipe}, {"fp32_warmup_steps"});
  if (const Policy* policy = PolicyOf(spec.loss_scale())) {
    note(spec.loss_scale(), {"loss_scale", "", "policy", std::string(policy->name)},
         KeysUnusedBy(*policy));
  }
  return idle;
}

Status CheckCombinations(const v1::JobSpec& spec) {
  if (const std::vector<IdleKey> idle = FindIdleKeys(spec); !idle.empty()) {
    return Invalid("{0}.{1} has no effect when {0}.{2} is {3}; remove it", idle[0].section,
                   idle[0].key, idle[0].selector, idle[0].choice);
  }
  for (const Conflict& conflict : kConflicts) {
    if (conflict.holds(spec)) return Invalid("{}", conflict.why);
  }
  return OkStatus();
}

}  // namespace halfstep
