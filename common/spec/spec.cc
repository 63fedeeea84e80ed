#include "common/spec/spec.h"

#include <absl/strings/str_split.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "common/arithmetic.h"
#include "common/spec/combinations.h"
#include "common/spec/drills.h"
#include "common/spec/engines.h"
#include "common/spec/policies.h"
#include "common/spec/script.h"
#include "common/spec/section.h"

namespace halfstep {
namespace {

constexpr int kMaxPrompts = 16;
constexpr int kMaxGroups = 100;
constexpr int kMaxDrills = 100;
constexpr int kMaxDrillAttempts = 10'000;

void ResolveTop(v1::JobSpec& spec, Status& status) {
  Section top(&spec, "", status);
  if (spec.name().empty()) spec.set_name("job");
  if (spec.name().size() > kMaxNameBytes) {
    top.Refuse("name", "has {} bytes; the limit is {}", spec.name().size(), kMaxNameBytes);
  }
  if (HasControlCharacter(spec.name())) top.Refuse("name", "holds a control character");
  spec.set_name(Abridge(Printable(spec.name()), kMaxNameBytes));
  top.Number("seed", 1, {0, 1e19});
  spec.has_script() ? ResolveScript(spec, status) : ResolveModel(spec, status);
  top.Number("priority", 0, {-kMaxPriority, kMaxPriority});
  top.Number("label_smoothing", std::nullopt, kFraction);
  if (!spec.has_steps() && !spec.has_epochs())
    top.Refuse("steps", "is required: the number of updates to apply; or give epochs");
  top.Number("epochs", std::nullopt, {0, 1e9, true});
  top.Number("steps", std::nullopt, {1, kMaxSteps});
}

void ResolveBatch(v1::BatchSpec& batch, int32_t sequence_length, Status& status) {
  Section section(&batch, "batch.", status);
  section.Number("tokens", std::nullopt, {1, 0x1p40});
  if (batch.has_tokens() && sequence_length <= 0)
    section.Refuse("tokens", "needs a data.sequence_length");
  if (batch.has_tokens() && status.ok()) {
    const int64_t samples =
        std::clamp<int64_t>(batch.tokens() / (2 * int64_t{sequence_length}), 1, 1 << 30);
    if (batch.has_size() && batch.size() != samples)
      section.Refuse("size", "and batch.tokens both say how large a batch is; remove one");
    batch.set_size(static_cast<int32_t>(samples));
  }
  section.Number("size", 16, {1, 1 << 20});
  section.Number("micro_size", std::nullopt, {1, 1 << 20});
  if (batch.micro_size() > batch.size()) {
    section.Refuse("micro_size", "is {}, but batch.size is only {}; lower it or leave it out",
                   batch.micro_size(), batch.size());
  }
}

void ResolveOptimizer(v1::OptimizerSpec& optimizer, Status& status) {
  Section section(&optimizer, "optimizer.", status);
  section.Choice("kind", {"adamw", "adam", "sgd"});
  section.Number("lr", 3e-4, kNotNegative);
  if (optimizer.kind() == "sgd") {
    section.Number("momentum", 0.9, kFraction);
  } else {
    section.Number("beta1", 0.9, kFraction);
    section.Number("beta2", 0.999, kFraction);
    section.Number("eps", 1e-8, {1e-30, 1e30});
  }
  section.Number("weight_decay", optimizer.kind() == "adamw" ? 0.01 : 0, kNotNegative);
  section.Number("clip_norm", 1, kNotNegative);
  if (optimizer.groups_size() > kMaxGroups)
    section.Refuse("groups", "lists {}; the limit is {}", optimizer.groups_size(), kMaxGroups);
  for (int i = 0; i < optimizer.groups_size(); ++i) {
    Section group(optimizer.mutable_groups(i), fmt::format("optimizer.groups[{}].", i), status);
    if (optimizer.groups(i).match().empty())
      group.Refuse("match", "is required: globs over parameter names, as in [\"*.bias\"]");
    group.Globs("match");
    group.Number("lr_multiplier", 1, {0, 1e6});
    group.Number("weight_decay", std::nullopt, kNotNegative);
  }
}

void ResolveSchedule(v1::ScheduleSpec& schedule, double peak, Status& status) {
  Section section(&schedule, "schedule.", status);
  section.Choice("kind", {"constant", "linear", "cosine", "inverse_sqrt", "wsd"});
  section.Number("warmup_steps", 0, {0, kMaxSteps});
  section.Number("warmup_ratio", std::nullopt, {0, 1});
  section.Number("decay_steps", std::nullopt, {1, kMaxSteps});
  if (schedule.kind() == "constant") return;
  section.Number("min_lr", 0, kNotNegative);
  if (schedule.min_lr() > peak) {
    section.Refuse("min_lr", "is {}, which is above optimizer.lr, {}; lower it", schedule.min_lr(),
                   peak);
  }
}

void ResolvePrecision(v1::PrecisionSpec& precision, Status& status) {
  Section section(&precision, "precision.", status);
  section.Choice("recipe", kRecipes);
  const Recipe* recipe = FindRecipe(precision.recipe());
  if (recipe == nullptr) return;
  if (precision.reduce().empty()) {
    precision.set_reduce(
        std::string(std::ranges::find(kWireFormats, recipe->masters, &WireFormat::dtype)->name));
  }
  section.Choice("reduce", kWireFormats);
  section.Number("fp32_warmup_steps", 0, {0, kMaxSteps});
  section.Number("reduce_bucket_bytes", kDefaultBucketBytes, {1, 0x1p40});
}

void ResolveLossScale(v1::LossScaleSpec& scale, Status& status) {
  Section section(&scale, "loss_scale.", status);
  const Policy* policy = PolicyOf(scale);
  if (policy == nullptr) return section.Choice("policy", kPolicies);
  if (scale.policy().empty() && scale.has_margin() && policy->signal != Policy::Signal::kPeak)
    section.Refuse("policy",
                   "is left out, so window or a factor makes it torch, which has no margin; set it "
                   "to adaptive");
  scale.set_policy(std::string(policy->name));
  const bool follows_peak = policy->signal == Policy::Signal::kPeak;
  if (follows_peak && scale.on_overflow().empty()) scale.set_on_overflow("retry");
  section.Choice("on_overflow", {"skip", "retry"});
  if (policy->scales_sum && scale.multiplies().empty()) scale.set_multiplies("sum");
  section.Choice("multiplies", {"mean", "sum"});
  constexpr Bounds kScales{kMinScale, kMaxScale};
  if (policy->signal == Policy::Signal::kNothing)
    return section.Number("initial", policy->initial, kScales);

  // A default gives way to the keys that are set.
  section.Number("initial", std::nullopt, kScales);
  section.Number("max", std::min(kMaxScale, std::max({policy->max, scale.initial(), scale.min()})),
                 kScales);
  section.Number("min",
                 std::min({policy->min, scale.max(), scale.has_initial() ? scale.initial() : 1}),
                 {kMinScale, scale.max()});
  section.Number("initial", std::max(scale.min(), std::min(policy->initial, scale.max())),
                 {scale.min(), scale.max()});
  section.Number("window",
                 policy->window > 0 ? std::optional<double>(policy->window) : std::nullopt,
                 {1, kMaxSteps});
  if (follows_peak) return section.Number("margin", 2, {0, 12});

  section.Number("growth_factor", 2, {1, 0x1p32, true});
  section.Number("backoff_factor", policy->has_one_factor ? 1 / scale.growth_factor() : 0.5,
                 {0, 1, true, true});
  if (policy->patience == Policy::Patience::kHysteresis) section.Number("hysteresis", 2, {1, 1000});
  if (policy->patience == Policy::Patience::kTolerance) {
    section.Number("tolerance", 0, {0, 1});
    section.Number("threshold", std::nullopt, {kMinScale, scale.max()});
  }
}

void ResolveDrills(v1::JobSpec& spec, Status& status) {
  if (spec.drills_size() > kMaxDrills)
    status.Update(Invalid("drills lists {}; the limit is {}", spec.drills_size(), kMaxDrills));
  for (int i = 0; i < spec.drills_size(); ++i) {
    v1::Drill& drill = *spec.mutable_drills(i);
    Section section(&drill, fmt::format("drills[{}].", i), status);
    if (drill.fault().empty()) section.Refuse("fault", "is required, such as gradient_overflow");
    section.Choice("fault", {"gradient_overflow", "forward_nan", "out_of_memory", "corrupt_replica",
                             "lost_worker", "frozen_worker", "spike", "wrong_gradient",
                             "faulty_device", "slow_worker"});
    if (HasFactor(drill.fault())) {
      section.Number("factor", 10,
                     drill.fault() == "slow_worker" ? Bounds{1, 100} : Bounds{0, 1e6});
    } else if (drill.has_factor()) {
      section.Refuse("factor", "has no effect on {}; remove it", drill.fault());
    }
    if (drill.fault() == "spike" && drill.rank() != 0)
      section.Refuse("rank", "has no effect, since a spike is on every rank; remove it");
    if (drill.attempts().empty() || drill.attempts_size() > kMaxDrillAttempts ||
        std::ranges::min(drill.attempts()) < 1) {
      section.Refuse("attempts", "must list up to {} attempts, counted from 1, as in [20, 21]",
                     kMaxDrillAttempts);
    }
    section.Number("rank", 0, {0, spec.workers().max() - 1.0});
  }
}

void ResolveRest(v1::JobSpec& spec, Status& status) {
  Section workers(spec.mutable_workers(), "workers.", status);
  workers.Number("min", 1, {1, kMaxWorkers});
  workers.Number("pipeline_stages", std::nullopt, {1, 256});
  if (status.ok())
    spec.mutable_workers()->set_min(
        static_cast<int32_t>(RoundUp(spec.workers().min(), StagesOf(spec))));
  const double least = spec.workers().min();
  workers.Number("max", std::max(64.0, least), {least, kMaxWorkers});
  workers.Number("shard_copies", std::nullopt, {1, 8});
  workers.Number("compare_every_steps", kDefaultCompareSteps, {0, kMaxSteps});
  workers.Number("stall_seconds", kDefaultStallSeconds, {1, 1e6});
  workers.Number("audit_every_steps", kDefaultAuditSteps, {0, kMaxSteps});
  Section spikes(spec.mutable_spikes(), "spikes.", status);
  spikes.Choice("action", {"report", "skip", "rollback", "ignore"});
  if (spec.spikes().action() != "ignore")
    spikes.Number("patience", kDefaultSpikePatience, {1, kMaxSteps});
  Section(spec.mutable_statistics(), "statistics.", status)
      .Number("every_steps", 50, {0, kMaxSteps});
}

// "min" or "max", if the name of a metric leaves no doubt.
std::optional<std::string_view> GoalByName(const std::string& metric) {
  const std::vector<std::string> words =
      absl::StrSplit(Lowercase(metric), absl::ByAnyChar("_-/ @"));
  const auto has_any = [&](std::initializer_list<std::string_view> known) {
    return std::ranges::find_first_of(words, known) != words.end();
  };
  if (has_any({"loss", "error", "perplexity", "mae", "mse", "rmse", "wer", "cer"})) return "min";
  if (has_any({"accuracy", "acc", "f1", "bleu", "auc", "precision", "recall", "iou", "reward"}))
    return "max";
  return std::nullopt;
}

void ResolveOutputs(v1::JobSpec& spec, Status& status) {
  Section validate(spec.mutable_validate(), "validate.", status);
  validate.Interval();
  validate.Number("beam_size", std::nullopt, {1, 64});
  validate.Number("length_penalty", std::nullopt, {-10, 10});
  validate.Number("patience", std::nullopt, {1, 1e6});
  if (spec.validate().has_metric() && !spec.has_script())
    validate.Choice("metric", {"loss", "accuracy", "f1", "bleu"});
  if (spec.validate().has_goal()) validate.Choice("goal", {"min", "max"});
  if (!spec.validate().has_goal() && !GoalByName(StoppingMetric(spec))) {
    validate.Refuse("goal",
                    "is required for the metric \"{}\": min if lower is better, or else max",
                    StoppingMetric(spec));
  }

  Section checkpoint(spec.mutable_checkpoint(), "checkpoint.", status);
  checkpoint.Interval();
  checkpoint.Number("average_last", std::nullopt, {0, 100});
  checkpoint.Number("keep", std::max(3, spec.checkpoint().average_last()), {1, 10'000});

  if (spec.export_().has_dtype())
    Section(spec.mutable_export_(), "export.", status).Choice("dtype", {"fp32", "fp16", "bf16"});
  if (!spec.has_sample()) return;
  Section(spec.mutable_sample(), "sample.", status).Interval();
  ResolveSample(*spec.mutable_sample(), "sample.", kMaxPrompts, status);
}

StatusOr<v1::JobSpec> Resolve(v1::JobSpec spec, bool needs_data) {
  if (spec.ByteSizeLong() > kMaxSpecBytes)
    return Invalid("the job is larger than the limit of 1 MiB");
  const size_t size_with_unknown = spec.ByteSizeLong();
  spec.DiscardUnknownFields();
  if (spec.ByteSizeLong() != size_with_unknown) {
    return Invalid(
        "the job has settings from a later release, which this one would ignore; upgrade Halfstep");
  }
  Status status;
  ResolveTop(spec, status);
  if (!spec.has_script()) {
    if (needs_data && spec.data().train().empty())
      status.Update(Invalid("data.train is required: a list of files, or a data set on the hub"));
    ResolveEngine(spec, status);
    ResolveData(spec, status);
    ResolveOptimizer(*spec.mutable_optimizer(), status);
  }
  ResolveBatch(*spec.mutable_batch(), spec.data().sequence_length(), status);
  ResolveSchedule(*spec.mutable_schedule(), spec.optimizer().lr(), status);
  ResolvePrecision(*spec.mutable_precision(), status);
  ResolveLossScale(*spec.mutable_loss_scale(), status);
  ResolveRest(spec, status);
  ResolveOutputs(spec, status);
  ResolveDrills(spec, status);
  HS_RETURN_IF_ERROR(status);
  HS_RETURN_IF_ERROR(CheckCombinations(spec));
  HS_RETURN_IF_ERROR(CheckEngineHasSettings(spec));
  return spec;
}

}  // namespace

StatusOr<v1::JobSpec> ResolveSpec(v1::JobSpec spec) { return Resolve(std::move(spec), true); }

StatusOr<v1::JobSpec> ResolveProbeSpec(v1::JobSpec spec) {
  if (!spec.has_steps() && !spec.has_epochs()) spec.set_steps(1);
  return Resolve(std::move(spec), false);
}

bool StopsAtMinimum(const v1::JobSpec& spec) {
  return spec.validate().has_goal() ? spec.validate().goal() == "min"
                                    : GoalByName(StoppingMetric(spec)) == "min";
}

Status CheckEnoughWorkers(const v1::JobSpec& spec, int workers) {
  if (const int least = spec.workers().min(); least > workers) {
    return Invalid(
        "workers.min is {}{}, so the job would wait for ever with --workers {}; it needs --workers "
        "{} or more",
        least, StagesOf(spec) > 1 ? ", by workers.pipeline_stages" : "", workers, least);
  }
  if (const int copies = spec.workers().shard_copies(); copies * StagesOf(spec) > workers) {
    return Invalid("workers.shard_copies is {}, which needs --workers {} or more", copies,
                   copies * StagesOf(spec));
  }
  return OkStatus();
}

bool SumsExactly(const v1::JobSpec& spec) {
  return FindRow(kWireFormats, spec.precision().reduce())->dtype == DType::kI64;
}

int64_t WarmupSteps(const v1::JobSpec& spec, int64_t total_steps) {
  if (!spec.schedule().has_warmup_ratio()) return spec.schedule().warmup_steps();
  // The allowance keeps 0.07 of 100 steps from rounding up to 8.
  return static_cast<int64_t>(
      std::ceil(spec.schedule().warmup_ratio() * static_cast<double>(total_steps) * (1 - 1e-14)));
}

int64_t SharesOfBatch(const v1::JobSpec& spec, int64_t workers) {
  // A stage idles while the pipeline fills and drains, which is then under a fifth of the time.
  return StagesOf(spec) > 1 ? 4 * workers : workers;
}

void FinishSpec(int64_t workers, int64_t samples_per_pass, v1::JobSpec& spec) {
  if (!spec.batch().has_micro_size()) {
    // An exact sum is of micro-batches' gradients, so these must come from the job alone.
    const int64_t shares = SumsExactly(spec) ? 4 : SharesOfBatch(spec, workers);
    const int64_t per_worker = CeilDiv(spec.batch().size(), shares);
    const int64_t most = std::max<int64_t>(1, samples_per_pass);
    spec.mutable_batch()->set_micro_size(
        static_cast<int32_t>(CeilDiv(per_worker, CeilDiv(per_worker, most))));
  }
  if (PolicyOf(spec.loss_scale())->window == 0 && !spec.loss_scale().has_window()) {
    const int64_t micro_batches = CeilDiv(spec.batch().size(), spec.batch().micro_size());
    spec.mutable_loss_scale()->set_window(std::max<int64_t>(1, (1 << 14) / micro_batches));
  }
}

}  // namespace halfstep
