#include "worker/engine/memory_plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "common/spec/amendment.h"
#include "common/spec/job_file.h"
#include "kernels/dry_backend.h"

namespace halfstep {
namespace {

constexpr int64_t kCpuReserveBytes = 128 << 20;

// Sequences of one length, whose ids do not matter.
class Blanks final : public Dataset {
 public:
  Blanks(Objective objective, int64_t length) : objective_(objective), zeros_(length) {}

  int64_t size() const override { return 1; }
  std::string fingerprint() const override { return ""; }
  int64_t CountTargets(int64_t /*sample*/) const override {
    return objective_ == Objective::kMaskedToken ? CeilDiv(15 * std::ssize(zeros_), 100)
                                                 : std::ssize(zeros_);
  }
  Status Append(int64_t sample, uint64_t key, HostBatch& batch) const override {
    batch.tokens.Append(zeros_, key);
    batch.targets.resize(batch.targets.size() + CountTargets(sample));
    if (objective_ == Objective::kTranslation) batch.source.Append(zeros_, key);
    if (objective_ != Objective::kMaskedToken) return OkStatus();
    batch.types.resize(batch.tokens.ids.size());
    batch.scored.resize(batch.targets.size());
    return OkStatus();
  }

 private:
  const Objective objective_;
  const std::vector<int32_t> zeros_;
};

class Planner {
 public:
  Planner(const Workload& workload, const Hardware& hardware)
      : workload_(workload), hardware_(hardware) {}

  // The default's second copies get only the room that is left, and so never slow a step.
  StatusOr<v1::MemoryPlan> Plan(v1::JobSpec spec, int workers,
                                std::optional<int> shards = std::nullopt) const {
    const int stages = StagesOf(spec);
    const int dp_size = std::clamp(workers, spec.workers().min(), spec.workers().max()) / stages;
    workload_.FitSpec(int64_t{dp_size} * stages, hardware_.appetite.tokens_per_pass, spec);
    const int most =
        std::min(dp_size, shards.value_or(ShardsFor(spec, dp_size, /*peak_dp_size=*/0, 1)));
    HS_ASSIGN_OR_RETURN(v1::MemoryPlan plan, FitPass(spec, dp_size, most));
    if (!plan.fits()) return plan;
    HS_ASSIGN_OR_RETURN(const int fewest, FindFewestShards(spec, dp_size, most));
    if (const int chosen = ShardsFor(spec, dp_size, dp_size, fewest); !shards && chosen != most) {
      HS_ASSIGN_OR_RETURN(plan, Measure(spec, dp_size, chosen));
    }
    plan.set_fewest_shards(fewest);
    return plan;
  }

  // Of each list, the first that fits.
  void FindRemedies(const v1::JobSpec& spec, v1::MemoryPlan& plan) const {
    std::vector<std::vector<Remedy>> lists = {{{{"batch.micro_size=1"}}},
                                              {{{"model.recompute=true"}}},
                                              {},
                                              {},
                                              {},
                                              {{{"precision.recipe=fp16_lean"}}},
                                              {}};
    for (int count = 2; count <= 64; count *= 2) {
      const std::string stages = fmt::format("workers.pipeline_stages={}", count);
      lists[2].push_back(
          {{"workers.shard_optimizer=true"}, std::max(plan.workers(), count * StagesOf(spec))});
      if (count > StagesOf(spec))
        lists[3].push_back({{stages}, std::max(count, plan.workers() / count * count)});
      if (count > StagesOf(spec) && !spec.workers().shard_optimizer() &&
          plan.workers() >= 2 * count)
        lists[4].push_back(
            {{stages, "workers.shard_optimizer=true"}, plan.workers() / count * count});
      if (count <= 4 && workload_.sequence_length >= 64 * count)
        lists[6].push_back(
            {{fmt::format("data.sequence_length={}", workload_.sequence_length / count)}});
    }
    if (spec.workers().shard_copies() > 1) lists.push_back({{{"workers.shard_copies=1"}}});
    if (spec.model().has_pretrained()) lists.push_back({{{"model.lora.rank=8"}}});
    for (const std::vector<Remedy>& list : lists) {
      const auto found = std::ranges::find_if(
          list, [&](const Remedy& remedy) { return Cures(spec, remedy, plan.workers()); });
      if (found == list.end()) continue;
      plan.add_remedies(
          fmt::format("{}{}", fmt::join(found->settings, " and "),
                      found->workers > 0 ? fmt::format(" on {} workers", found->workers) : ""));
    }
  }

 private:
  struct Remedy {
    std::vector<std::string> settings;
    int workers = 0;  // If it needs its own number.
  };

  bool Cures(const v1::JobSpec& spec, Remedy remedy, int workers) const {
    if (remedy.workers > spec.workers().max())
      remedy.settings.push_back(fmt::format("workers.max={}", remedy.workers));
    const StatusOr<v1::Amendment> amendment = ReadAmendment(remedy.settings);
    v1::JobSpec with_data = spec;
    with_data.mutable_data()->add_train("any");  // A probe's job may have none.
    const StatusOr<v1::JobSpec> changed =
        amendment.ok() ? Amend(with_data, *amendment) : amendment.status();
    return changed.ok() && Plan(*changed, remedy.workers > 0 ? remedy.workers : workers)
                               .value_or(v1::MemoryPlan())
                               .fits();
  }

  // Makes the pass in `spec` smaller until it fits, or nothing is left to try.
  StatusOr<v1::MemoryPlan> FitPass(v1::JobSpec& spec, int dp_size, int shards) const {
    while (true) {
      HS_ASSIGN_OR_RETURN(v1::MemoryPlan plan, Measure(spec, dp_size, shards));
      const bool halves = spec.batch().micro_size() > 1 && !SumsExactly(spec);
      if (plan.fits() || (!halves && spec.model().has_recompute())) return plan;
      halves ? spec.mutable_batch()->set_micro_size((spec.batch().micro_size() + 1) / 2)
             : spec.mutable_model()->set_recompute(true);
    }
  }

  // By bisection, given that `most` shards fit.
  StatusOr<int> FindFewestShards(const v1::JobSpec& spec, int dp_size, int most) const {
    for (int least = 1; least < most;) {
      const int middle = std::midpoint(least, most);
      HS_ASSIGN_OR_RETURN(const v1::MemoryPlan plan, Measure(spec, dp_size, middle));
      const bool has_room = std::ranges::all_of(plan.stages(), [&](const v1::StagePlan& stage) {
        return stage.peak_bytes() <= hardware_.room_bytes;
      });
      has_room ? most = middle : least = middle + 1;
    }
    return most;
  }

  StatusOr<v1::MemoryPlan> Measure(const v1::JobSpec& spec, int dp_size, int shards) const {
    const int workers = dp_size * StagesOf(spec);
    v1::MemoryPlan plan;
    plan.set_shards(shards);
    plan.set_workers(workers);
    plan.set_usable_bytes(hardware_.usable_bytes);
    plan.set_micro_size(spec.batch().micro_size());
    plan.set_recompute(spec.model().recompute());
    plan.set_parameters(workload_.model->CountParameters());
    plan.set_fits(true);
    for (int rank = 0; rank < workers; rank += dp_size) {
      HS_ASSIGN_OR_RETURN(v1::StagePlan stage,
                          DryRun(spec, ParallelRank::Of(spec, rank, workers, shards)));
      if (stage.peak_bytes() > hardware_.usable_bytes) plan.set_fits(false);
      *plan.add_stages() = std::move(stage);
    }
    return plan;
  }

  StatusOr<v1::StagePlan> DryRun(const v1::JobSpec& spec, const ParallelRank& parallel) const {
    auto owned = std::make_unique<DryBackend>(hardware_.appetite);
    const DryBackend& backend = *owned;
    Device device(std::move(owned));
    // A model of its own, since a run binds the parameters to its device. Its config has only the
    // blocks that are kept.
    ModelOptions options = OptionsOf(spec.model());
    options.layers.clear();
    HS_ASSIGN_OR_RETURN(const std::unique_ptr<Model> model,
                        BuildModel(nlohmann::json::parse(workload_.model->config_json), options));
    HS_ASSIGN_OR_RETURN(const std::unique_ptr<ParameterStore> store,
                        ParameterStore::Create(device, *model, spec, WeightSource(), parallel));
    Trainer trainer(device, *model, *store, spec);
    const auto pretend = [](const std::string& /*name*/, int rank,
                            int size) -> StatusOr<std::unique_ptr<Communicator>> {
      return std::make_unique<SoloCommunicator>(rank, size);
    };
    std::vector<int> shards(parallel.dp_size);
    for (int rank = 0; rank < parallel.dp_size; ++rank) shards[rank] = rank % parallel.shards;
    HS_ASSIGN_OR_RETURN(
        const ProcessGroups groups,
        ProcessGroups::Connect(parallel, shards, store->layout().sharing(), pretend));

    // Samples of several lengths are taken to have the mean, and a pack to be two of the longest.
    const int64_t sides = model->objective == Objective::kTranslation ? 2 : 1;
    const int64_t longest = spec.data().sequence_length();
    const int64_t tokens =
        workload_.sample_tokens > 0 ? CeilDiv(workload_.sample_tokens, sides) : longest;
    const int64_t sequences = spec.batch().micro_size() * std::max<int64_t>(1, tokens / longest);
    const int64_t per_dp_rank =
        CeilDiv(CeilDiv(spec.batch().size(), spec.batch().micro_size()), parallel.dp_size);
    worker::v1::TrainTask task;
    task.set_recipe(spec.precision().recipe());
    task.set_loss_scale(1);
    task.set_wire_scale(1);
    task.set_micro_size(static_cast<int32_t>(sequences));
    task.set_samples(
        static_cast<int32_t>(sequences * parallel.dp_size *
                             std::min<int64_t>(per_dp_rank, parallel.stages - parallel.stage + 1)));
    task.set_recompute(spec.model().recompute());
    worker::v1::Trained ignored;
    HS_RETURN_IF_ERROR(
        trainer.Train(task, Blanks(model->objective, std::min(tokens, longest)), groups, ignored));

    v1::StagePlan stage;
    stage.set_first_segment(model->segments()[store->layout().segments.begin].name);
    stage.set_last_segment(model->segments()[store->layout().segments.end - 1].name);
    stage.set_state_bytes(store->bytes());
    stage.set_peak_bytes(backend.peak_bytes());
    return stage;
  }

  const Workload& workload_;
  const Hardware& hardware_;
};

}  // namespace

Hardware Hardware::Gpu(int64_t memory_bytes) {
  return {Backend::kGpuAppetite, memory_bytes - Backend::GpuReserveBytes(memory_bytes)};
}

Hardware Hardware::Cpu(int64_t memory_bytes) {
  return {Backend::kCpuAppetite, memory_bytes - std::min(kCpuReserveBytes, memory_bytes / 4)};
}

Hardware Hardware::Of(const Device& device, int node_workers) {
  const int64_t gpu_bytes = device.traits().memory_bytes;
  Hardware hardware =
      gpu_bytes > 0 ? Gpu(gpu_bytes) : Cpu(AvailableMemoryBytes() + device.held_bytes());
  hardware.usable_bytes = std::min(hardware.usable_bytes, device.limit_bytes());
  hardware.room_bytes = hardware.usable_bytes;
  if (gpu_bytes == 0 && node_workers > 1)
    hardware.room_bytes =
        std::min(hardware.room_bytes, Cpu(AvailableMemoryBytes() / node_workers).usable_bytes);
  return hardware;
}

StatusOr<v1::MemoryPlan> PlanMemory(const v1::JobSpec& spec, const Workload& workload, int workers,
                                    const Hardware& hardware, std::optional<int> shards) {
  const Planner planner(workload, hardware);
  HS_ASSIGN_OR_RETURN(v1::MemoryPlan plan, planner.Plan(spec, workers, shards));
  if (!plan.fits()) planner.FindRemedies(spec, plan);
  return plan;
}

int64_t RoomForPackedWeights(const v1::MemoryPlan& plan, const Hardware& hardware) {
  int64_t spare = hardware.room_bytes;
  for (const v1::StagePlan& stage : plan.stages())
    spare = std::min(spare, hardware.room_bytes - stage.peak_bytes());
  return std::max<int64_t>(0, spare / 8);
}

}  // namespace halfstep
