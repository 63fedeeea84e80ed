#include "coordinator/job/job.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <algorithm>
#include <utility>

#include "coordinator/job/attempts.h"
#include "coordinator/job/checkpoints.h"
#include "coordinator/job/commands.h"
#include "coordinator/job/ending.h"
#include "coordinator/job/evaluations.h"
#include "coordinator/job/exports.h"
#include "coordinator/job/generations.h"
#include "coordinator/job/members.h"
#include "coordinator/job/reports.h"

namespace halfstep::coordinator {
namespace {

// What the time from `action` on goes to. None if the job only waits for what is under way.
std::optional<Pursuit> PursuitOf(Action action, const JobFacts& facts) {
  switch (action) {
    case Action::kWait:
      if (facts.stopped) return Pursuit::kStopped;
      if (facts.task_running || facts.disk_busy) return std::nullopt;
      return facts.ranks < facts.min_workers && !facts.checkpoint_under_way ? Pursuit::kQueueing
                                                                            : Pursuit::kCheckpoint;
    case Action::kAwaitWorkers:
      return Pursuit::kQueueing;
    case Action::kTrain:
      return Pursuit::kAttempt;
    case Action::kValidate:
    case Action::kValidateAverage:
    case Action::kSample:
      return Pursuit::kValidation;
    case Action::kCheckWeights:
    case Action::kSnapshot:
    case Action::kExport:
      return Pursuit::kCheckpoint;
    case Action::kCompareReplicas:
      return Pursuit::kChecks;
    default:
      return Pursuit::kLoading;
  }
}

// Carries out an action. Returns whether the job may have more to do at once.
bool Act(Transaction& tx, Action action, const JobFacts& facts) {
  JobParts& job = tx.job;
  switch (action) {
    case Action::kWait:
    case Action::kAwaitSettling:
      return false;
    case Action::kAwaitWorkers:
      // Workers that hold the state stay, so that nothing is lost while the job waits.
      if (!facts.holds_state) tx.ReleaseAll();
      job.restorer.Invalidate();
      [[fallthrough]];
    case Action::kAwaitRejoin:
      tx.Enter(v1::JOB_STATE_QUEUED);
      return false;
    case Action::kReadFolder:
      tx.Enter(v1::JOB_STATE_STARTING);
      ReadFolder(tx);
      return false;
    case Action::kFormGeneration:
      tx.Enter(v1::JOB_STATE_STARTING);
      FormGeneration(tx);
      break;
    case Action::kRollBack:
      RollBack(tx);
      break;
    case Action::kConfirmCheckpoint:
      job.lifecycle.Clear(Lifecycle::Command::kCheckpoint);
      break;
    case Action::kApplySettings:
      ApplySettings(tx);
      break;
    case Action::kStop:
      StopJob(tx);
      break;
    case Action::kRedistribute:
      tx.ForgetReplicas();
      break;
    case Action::kReleaseLeavers:
      ReleaseLeavers(tx, facts);
      break;
    case Action::kCompareReplicas:
      StartComparison(tx);
      break;
    case Action::kValidate:
      StartValidation(tx);
      break;
    case Action::kValidateAverage:
      StartValidation(tx, SourcesOfExport(job.training(), job.checkpoints));
      break;
    case Action::kSample:
      StartSampling(tx);
      break;
    case Action::kCheckWeights:
      StartWeightCheck(tx);
      break;
    case Action::kSnapshot:
      StartSnapshot(tx, facts);
      break;
    case Action::kExport:
      StartExport(tx, IsFinishing(facts) && !job.lifecycle.export_step());
      break;
    case Action::kKeepModel:
      KeepModel(tx, IsFinishing(facts));
      break;
    case Action::kTrain:
      StartAttempt(tx);
      break;
  }
  return job.barrier.state() != Barrier::State::kCollecting;
}

}  // namespace

Job::Job(store::v1::JobRecord record, worker::v1::ProgressRecord progress_record,
         const Sandbox& sandbox)
    : parts_(record, std::move(progress_record), sandbox), record_(std::move(record)) {
  parts_.WriteTo(record_);
  saved_bytes_ = DurableBytes();
}

int Job::MaxWorkers() const {
  using enum Lifecycle::Command;
  const Lifecycle& lifecycle = parts_.lifecycle;
  if (lifecycle.ending()) return lifecycle.Pending(kExport) ? WorkersNeeded(parts_.Facts()) : 0;
  const bool stops = lifecycle.state() >= Lifecycle::State::kStopping;
  return stops ? 0 : parts_.spec().workers().max();
}

void Job::Handle(Context& context, absl::FunctionRef<void(Transaction&)> handler) {
  HandleIf(context, [&](Transaction& tx) {
    handler(tx);
    return true;
  });
}

void Job::HandleIf(Context& context, absl::FunctionRef<bool(Transaction&)> handler) {
  const size_t first_effect = context.effects.size();
  Transaction tx(parts_, context);
  parts_.time.CountUpTo(context.now);
  const bool changed = handler(tx);
  if (changed) Advance(tx);
  if (changed || context.effects.size() > first_effect) {
    parts_.history.ShowGoodput(parts_.time.record().goodput());
    parts_.history.WriteTo(*record_.mutable_job());
  }
  record_.mutable_job()->set_reason(parts_.lifecycle.reason());
  if (changed) SaveIfChanged(context, first_effect);
  released_.insert(released_.end(), tx.released().begin(), tx.released().end());
  faulty_.insert(faulty_.end(), tx.faulty().begin(), tx.faulty().end());
}

std::string Job::DurableBytes() {
  parts_.WriteAllButSettingsTo(scratch_);
  // The reason for a wait is worked out anew, and any other changes only with the state.
  scratch_.mutable_job()->clear_reason();
  // The progress record is not synced at each step, but its giving up of the replicas must be.
  std::string bytes = std::to_string(parts_.settings.edits()) +
                      (parts_.progress.weights() == WeightVersion() ? "-" : "+");
  {
    google::protobuf::io::StringOutputStream appender(&bytes);
    google::protobuf::io::CodedOutputStream stream(&appender);
    stream.SetSerializationDeterministic(true);
    scratch_.SerializeToCodedStream(&stream);
  }
  return bytes;
}

void Job::SaveIfChanged(Context& context, size_t first_effect) {
  std::string bytes = DurableBytes();
  if (bytes == saved_bytes_) return;
  saved_bytes_ = std::move(bytes);
  parts_.WriteTo(record_);
  std::vector<Effect> others;
  auto end_of_writes = context.effects.begin() + static_cast<std::ptrdiff_t>(first_effect);
  for (auto effect = end_of_writes; effect != context.effects.end(); ++effect) {
    const bool is_write = std::holds_alternative<AppendEvent>(*effect) ||
                          std::holds_alternative<SaveProgress>(*effect);
    is_write ? std::iter_swap(end_of_writes++, effect) : others.push_back(std::move(*effect));
  }
  context.effects.erase(end_of_writes, context.effects.end());
  context.effects.emplace_back(SaveJob{record_});
  std::ranges::move(others, std::back_inserter(context.effects));
}

void Job::Advance(Transaction& tx) {
  if (parts_.barrier.state() != Barrier::State::kCollecting) parts_.exporter.CutShort();
  AdvanceCheckpoint(tx);
  for (bool goes_on = true; goes_on;) {
    const JobFacts facts = parts_.Facts();
    const NextAction next = PlanNext(facts);
    if (!next.reason.empty() || facts.stopped)
      record_.mutable_job()->set_activity(std::string(next.reason));
    if (const std::optional<Pursuit> pursuit = PursuitOf(next.action, facts))
      parts_.time.Begin(*pursuit);
    goes_on = Act(tx, next.action, facts);
  }
  tx.FlushDecision();
}

void Job::OnMessage(Context& context, WorkerId from, worker::v1::ConnectRequest message) {
  HandleIf(context, [&](Transaction& tx) { return OnMemberMessage(tx, from, std::move(message)); });
}

void Job::OnCommitted(Context& context, const Status& status) {
  Handle(context, [&](Transaction& tx) {
    const bool is_export = parts_.exporter.state() == Exporter::State::kCommitting;
    is_export ? OnExportEnded(tx, status) : OnCheckpointEnded(tx, status);
  });
}

void Job::ExplainWait(std::string reason) {
  record_.mutable_job()->set_reason(reason);
  parts_.lifecycle.Explain(std::move(reason));
}

}  // namespace halfstep::coordinator
