#include "worker/engine/replica.h"

#include <cmath>

#include "common/process/log.h"
#include "common/spec/json.h"
#include "common/spec/plan_text.h"
#include "common/spec/spec.h"
#include "common/text.h"
#include "worker/engine/back_ends.h"
#include "worker/engine/generate/translation_score.h"
#include "worker/engine/memory_advice.h"
#include "worker/engine/memory_plan.h"
#include "worker/engine/parameters/export.h"

namespace halfstep {
namespace {

constexpr int kMaxWorkersOnAMachine = 8;

}  // namespace

StatusOr<std::unique_ptr<Replica>> Replica::Create(Device& device, const worker::v1::FormTask& form,
                                                   int32_t& fewest_shards,
                                                   std::shared_ptr<LoadProgress> progress) {
  HS_ASSIGN_OR_RETURN(const v1::JobSpec spec, ResolveSpec(form.spec()));
  HS_ASSIGN_OR_RETURN(Workload workload, Workload::Open(spec, {.sandbox = Sandbox::Of(form),
                                                               .model_rules = form.model_rules(),
                                                               .progress = std::move(progress)}));
  const ParallelRank parallel = ParallelRank::Of(form);
  const bool shards_are_fixed = form.has_peer_rank() || spec.workers().has_shard_copies();
  const Hardware hardware = Hardware::Of(device, form.node_workers());
  HS_ASSIGN_OR_RETURN(const v1::MemoryPlan plan,
                      PlanMemory(spec, workload, form.size(), hardware,
                                 shards_are_fixed ? std::optional(parallel.shards) : std::nullopt));
  HS_RETURN_IF_ERROR(CheckFits(plan));
  fewest_shards = std::min(plan.fewest_shards(), parallel.dp_size);
  if (fewest_shards > parallel.shards)
    return absl::ResourceExhaustedError("it has no room for two copies of each shard");
  HS_RETURN_IF_ERROR(workload.Allocate(device, spec, parallel));
  workload.store->packed().Reset(RoomForPackedWeights(plan, hardware));
  std::unique_ptr<Replica> replica(
      new Replica(device, std::move(workload), spec, Sandbox::Of(form)));
  replica->fitting_micro_size_ = plan.micro_size();
  return replica;
}

Replica::Replica(Device& device, Workload workload, const v1::JobSpec& spec, Sandbox sandbox)
    : device_(device),
      spec_(spec),
      workload_(std::move(workload)),
      peak_flops_(device.backend().PeakFlops(FindRecipe(spec.precision().recipe())->activations)),
      export_type_(spec.export_().has_dtype() ? FindRow(kWireFormats, spec.export_().dtype())->dtype
                                              : DType::kF32),
      sandbox_(std::move(sandbox)) {}

Status Replica::Join(const worker::v1::FormTask& form,
                     const std::shared_ptr<Rendezvous>& rendezvous, const std::string& host,
                     worker::v1::Formed& result) {
  ParameterStore& store = *workload_.store;
  groups_.reset();
  // The task that ended the last generation may have run out of memory.
  if (form.keep_replica() && !device_.status().ok()) workload_.trainer->RecoverFromShortage();
  if (form.has_checkpoint()) {
    HS_ASSIGN_OR_RETURN(const Path checkpoint, Sandbox::Of(form).LocateFolder(form.checkpoint()));
    HS_RETURN_IF_ERROR(LoadCheckpoint(device_, store.StateTensors(), checkpoint));
  } else if (!form.keep_replica() && !form.has_peer_rank()) {
    HS_RETURN_IF_ERROR(store.Initialize());
  }
  const auto connect = [&](const std::string& group, int rank, int size) {
    return Connect(device_,
                   group.empty() ? rendezvous : std::make_shared<Rendezvous>(*rendezvous, group),
                   rank, size, host);
  };
  HS_ASSIGN_OR_RETURN(groups_, ProcessGroups::Connect(ParallelRank::Of(form),
                                                      {form.shards().begin(), form.shards().end()},
                                                      store.layout().sharing(), connect));
  GreetNeighbours();
  if (form.has_peer_rank()) TransferState(form);
  // A replica that is kept must not forget a weight that its last update held back.
  if (!form.keep_replica()) store.MastersChanged();
  // A gather that the last generation cut short may have left garbage in the working copy.
  if (store.parallel().shards > 1) store.ForgetWeights();
  return Describe(result);
}

// NCCL allocates for a send or a receive when it is first made, so that happens here and not in the
// middle of a step.
void Replica::GreetNeighbours() {
  const StageTransport* transport = workload_.trainer->transport();
  if (transport == nullptr) return;
  const Array out = device_.Allocate(DType::kF32, 1, 1);
  const Array in = device_.Allocate(DType::kF32, 1, 1);
  device_.Zero(out);
  const ParallelRank& parallel = groups_->parallel();
  for (const int peer : {parallel.stage - 1, parallel.stage + 1}) {
    if (peer >= 0 && peer < parallel.stages)
      transport->Exchange(groups_->pipeline(), peer, {out}, {in});
  }
}

Status Replica::Describe(worker::v1::Formed& result) {
  uint64_t frozen = workload_.store->frozen().fingerprint();
  const Array sum = device_.UploadRow<uint64_t>(DType::kI64, {&frozen, 1});
  HS_RETURN_IF_ERROR(device_.status());
  groups_->pipeline().AllReduce(sum);
  groups_->pipeline().Join();
  HS_RETURN_IF_ERROR(device_.Download(sum, std::as_writable_bytes(std::span(&frozen, 1))));
  HS_RETURN_IF_ERROR(groups_->status());
  frozen_fingerprint_ = frozen;
  if (frozen != 0) result.set_frozen_fingerprint(fmt::format("{:016x}", frozen));
  const int64_t trained = workload_.model->CountParameters(/*frozen=*/false);
  result.set_frozen_parameters(workload_.model->CountParameters(/*frozen=*/true));
  result.set_parameters(trained + result.frozen_parameters());
  result.set_checkpoint_bytes(4 * trained * std::ssize(workload_.store->StateBuffers()));
  result.mutable_defaults()->mutable_data()->set_sequence_length(workload_.sequence_length);
  if (!workload_.commit.empty())
    result.mutable_defaults()->mutable_model()->set_commit(workload_.commit);
  result.set_task(TaskOf(workload_.model->objective));
  result.set_data_fingerprint(workload_.train->fingerprint());
  if (workload_.valid) result.set_valid_fingerprint(workload_.valid->fingerprint());
  result.set_config_fingerprint(workload_.model->config_fingerprint);
  result.set_data_rules_matter(workload_.data_rules_matter);
  result.set_guessing_loss(std::log(workload_.model->vocabulary));
  result.set_samples(workload_.train->size());
  result.set_samples_per_pass(
      workload_.SamplesPerPass(spec_, device_.traits().appetite.tokens_per_pass));
  result.set_fitting_micro_size(fitting_micro_size_);
  for (const std::string& note : workload_.notes) result.add_notes(Abridge(Printable(note), 500));
  return OkStatus();
}

// A transfer that is cut short leaves garbage, so a rank that is current receives into its
// gradients.
void Replica::TransferState(const worker::v1::FormTask& form) {
  const bool spectator = form.keep_replica() && form.rank() != form.peer_rank();
  const Tensor& spare = workload_.store->gradients();
  const int source = groups_->CopyRankOf(form.peer_rank() % groups_->parallel().dp_size);
  for (const Tensor& buffer : workload_.store->StateBuffers()) {
    const int64_t pieces = CeilDiv(buffer.bytes(), spare.bytes());
    for (int64_t index = 0; index < pieces; ++index) {
      Tensor piece = buffer.Columns(Share(buffer.columns, pieces, index));
      if (spectator) piece.data = spare.data;
      groups_->copies().Broadcast(piece, source);
    }
  }
  groups_->copies().Join();
  // The gaps between parameters are summed with the rest, and must stay zero.
  if (spectator) device_.Zero(spare);
}

Status Replica::Run(const worker::v1::Plan& plan, worker::v1::Report& report) {
  if (!groups_) return absl::InternalError("a task came before its generation had formed");
  if (plan.has_train()) return Train(plan.train(), *report.mutable_trained());
  if (plan.has_evaluate() && (workload_.valid != nullptr || plan.evaluate().training_samples() > 0))
    return Evaluate(plan.evaluate(), *report.mutable_evaluated());
  if (plan.has_sample() && workload_.prompts)
    return Sample(plan.sample(), *report.mutable_generated());
  if (plan.has_snapshot() || plan.has_export_()) return Save(plan, *report.mutable_saved());
  if (!plan.has_compare()) return absl::UnimplementedError("this worker does not know the task");
  report.mutable_compared();
  return OkStatus();
}

Status Replica::ReportChecks(const worker::v1::Plan& plan, worker::v1::Report& report) {
  ParameterStore& store = *workload_.store;
  const bool saves = plan.has_snapshot() || plan.has_export_();
  // An attempt has just read the checksums along with its own results.
  if (saves || plan.has_form() || plan.has_compare())
    HS_RETURN_IF_ERROR(workload_.trainer->CheckUpdate());
  const ParameterStore::UpdateCheck check = store.update_check();
  if (check.written) report.set_update_checksum(*check.written);
  report.set_state_damaged(check.damaged);
  // A replica that has copies is compared with them by its digest, which may show a cheaper cure.
  if (saves && groups_ && groups_->copies().size() == 1) {
    HS_ASSIGN_OR_RETURN(const bool drifted, store.HasFrozenDrift());
    report.set_state_damaged(check.damaged || drifted);
  }
  return OkStatus();
}

// Running out of memory is a fault of the attempt, which the coordinator may have a cure for.
Status Replica::Train(const worker::v1::TrainTask& task, worker::v1::Trained& result) {
  spec_.mutable_batch()->set_micro_size(task.micro_size());
  if (task.recompute()) spec_.mutable_model()->set_recompute(true);
  device_.FailAllocation(std::exchange(unreported_shortage_, OkStatus()));
  Status status = workload_.trainer->Train(task, *workload_.train, *groups_, result);
  result.mutable_timings()->set_peak_flops(peak_flops_);
  if (const Status peers = groups_->status(); !status.ok() && absl::IsResourceExhausted(peers)) {
    unreported_shortage_ = peers;
    return absl::UnavailableError(peers.message());
  }
  if (!absl::IsResourceExhausted(status)) return status;
  result.Clear();
  result.set_grad_norm(NAN);
  result.mutable_scores()->set_loss_sum(NAN);
  *result.mutable_fault() = MakeFault(v1::CAUSE_OUT_OF_MEMORY, "", NAN);
  result.mutable_fault()->set_detail(Message(status));
  result.mutable_fault()->set_advice(MemoryAdvice(spec_));
  for (std::string& setting : MemorySettings(spec_))
    result.mutable_fault()->add_settings(std::move(setting));
  return OkStatus();
}

StatusOr<WeightSource> Replica::MeanOf(
    const google::protobuf::RepeatedPtrField<std::string>& checkpoints) {
  std::vector<Path> folders;
  for (const std::string& checkpoint : checkpoints) {
    HS_ASSIGN_OR_RETURN(folders.emplace_back(), sandbox_.LocateFolder(checkpoint));
  }
  WeightSource mean = workload_.weights;
  HS_RETURN_IF_ERROR(
      mean.UseCheckpoints(*workload_.model, folders, [this] { device_.NoteActivity(); }));
  return mean;
}

Status Replica::Evaluate(const worker::v1::EvaluateTask& task, worker::v1::Scores& result) {
  HS_ASSIGN_OR_RETURN(const WeightSource mean, MeanOf(task.average()));
  const auto score = [&] { return Score(task, result); };
  Status status = task.average().empty() ? score() : workload_.store->WithMasters(mean, score);
  // The job goes on, to try again with less or to save its weights.
  if (!status.ok()) workload_.trainer->RecoverFromShortage();
  if (!absl::IsResourceExhausted(status)) return status;
  return Error(status.code(), "{}; {}", Message(status), MemoryAdvice(spec_));
}

Decoder::Stage Replica::DecoderStage() const {
  const StageTransport* transport = workload_.trainer->transport();
  return {workload_.store->layout().segments, transport,
          transport == nullptr ? nullptr : &groups_->pipeline()};
}

Status Replica::Score(const worker::v1::EvaluateTask& task, worker::v1::Scores& result) {
  if (task.training_samples() > 0)
    return workload_.trainer->Evaluate(task, *workload_.train, *groups_, result);
  HS_RETURN_IF_ERROR(workload_.trainer->Evaluate(task, *workload_.valid, *groups_, result));
  if (!workload_.beams) return OkStatus();
  BeamOptions beams = *workload_.beams;
  if (task.sample_limit() > 0) beams.max_sentences = task.sample_limit();
  // Every stage comes to the same translations, and the first answers for them.
  worker::v1::Scores repeated;
  const StatusOr<std::string> lines = [&] {
    Decoder decoder(device_, *workload_.model, *FindRecipe(task.recipe()), DecoderStage());
    return ScoreTranslations(device_, decoder, beams, *workload_.codec, *workload_.valid_examples,
                             groups_->data_parallel(),
                             groups_->parallel().stage == 0 ? result : repeated);
  }();
  device_.Trim();
  if (!lines.ok() || groups_->parallel().rank() != 0 || task.hypotheses().empty())
    return lines.status();
  // The scores stand without them, and a full disk must not stop the job.
  Status saved = sandbox_.Locate(task.hypotheses()).status();
  if (saved.ok()) saved = MakeFolders(Path(task.hypotheses()).parent_path());
  if (saved.ok()) saved = WriteFileAtomically(task.hypotheses(), *lines);
  if (!saved.ok()) Log(Severity::kWarning, "the hypotheses were not saved: {}", Message(saved));
  return OkStatus();
}

Status Replica::Sample(const worker::v1::SampleTask& task, v1::Generated& result) {
  HS_ASSIGN_OR_RETURN(const Recipe* recipe, workload_.trainer->UseRecipe(task.recipe(), *groups_));
  HS_RETURN_IF_ERROR(device_.Synchronize());
  HS_RETURN_IF_ERROR(groups_->status());
  if (groups_->parallel().dp_rank != 0) return OkStatus();
  const StatusOr<std::vector<std::string>> texts = [&] {
    Decoder decoder(device_, *workload_.model, *recipe, DecoderStage());
    return workload_.prompts->Answer(decoder, [] { return true; });
  }();
  workload_.trainer->Release();
  // Other stages would be left waiting, unless it is the logits that they all have.
  if (groups_->parallel().stages > 1 && !absl::IsAborted(texts.status()))
    HS_RETURN_IF_ERROR(texts.status());
  if (texts.ok()) result.mutable_texts()->Assign(texts->begin(), texts->end());
  result.set_failure(Message(texts.status()));
  return OkStatus();
}

Status Replica::Export(const worker::v1::SaveTask& task, worker::v1::Saved& saved) {
  if (groups_->parallel().rank() != 0) return OkStatus();
  HS_ASSIGN_OR_RETURN(const WeightSource source, MeanOf(task.average()));
  // Before its first step, the source has what a model that is split would.
  const bool on_device = task.average().empty() && groups_->parallel().parts() == 1;
  const Trained trained = on_device ? Trained::kOnDevice : Trained::kInSource;
  const Model& model = *workload_.model;
  HS_ASSIGN_OR_RETURN(const std::vector<v1::ExportedFile> files,
                      ExportModel(device_, model, source, trained, frozen_fingerprint_,
                                  export_type_, workload_.files, task.staging()));
  saved.mutable_exported_files()->Add(files.begin(), files.end());
  // An adapter is of use only beside a base model that can be loaded as it is.
  if (model.adapters.empty() || !spec_.model().has_pretrained() || !spec_.model().layers().empty())
    return OkStatus();
  SmallFiles companions = workload_.files;
  companions[kAdapterConfigFile] =
      PeftConfigOf(model, spec_.model().pretrained(), workload_.commit);
  if (!spec_.model().config().fields().empty())
    companions[kConfigChangesFile] =
        Json{{"format_version", 1}, {"config", ToJson(spec_.model().config())}}.dump(2) + "\n";
  HS_ASSIGN_OR_RETURN(const std::vector<v1::ExportedFile> adapter,
                      ExportAdapter(device_, model, source, trained, export_type_, companions,
                                    Path(task.staging()) / kStagedAdapter));
  saved.mutable_adapter_files()->Add(adapter.begin(), adapter.end());
  return OkStatus();
}

Status Replica::Save(const worker::v1::Plan& plan, worker::v1::Saved& saved) {
  ParameterStore& store = *workload_.store;
  // Saving needs a little memory, and the last pass may hold all that there is.
  if (!device_.status().ok()) workload_.trainer->RecoverFromShortage();
  if (!plan.snapshot().background()) workload_.trainer->Release();
  HS_RETURN_IF_ERROR(store.CheckFinite());
  if (plan.has_export_()) return Export(plan.export_(), saved);
  const ParallelRank& parallel = groups_->parallel();
  CheckpointShare share(device_, store.StateTensors(), groups_->copies().rank(),
                        groups_->copies().size(), parallel.rank());
  // The other workers on this machine see the same free memory, and want it at the same moment.
  const int64_t wanted_bytes = share.bytes() * std::min(parallel.size(), kMaxWorkersOnAMachine);
  if (plan.snapshot().background() && wanted_bytes < AvailableMemoryBytes() / 2) {
    saved.set_pending(share.Detach().ok());
    if (saved.pending()) {
      snapshot_ = std::make_shared<const CheckpointShare>(std::move(share));
      return OkStatus();
    }
    device_.Reset();
  }
  std::atomic<int64_t> blocks = 0;
  HS_ASSIGN_OR_RETURN(const std::vector<store::v1::Shard> shards,
                      share.Write(plan.snapshot().staging(), blocks));
  saved.mutable_shards()->Add(shards.begin(), shards.end());
  return OkStatus();
}

}  // namespace halfstep
