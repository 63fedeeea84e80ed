#include "tests/sim/node.h"

#include "common/spec/protocol.h"
#include "common/spec/spec.h"

namespace halfstep::sim {
namespace {

constexpr absl::Duration kPollInterval = absl::Milliseconds(60);
constexpr absl::Duration kKeepalive = absl::Seconds(8);

auto KeyOf(const worker::v1::TaskId& task) {
  return std::tuple(task.job_id(), task.generation(), task.sequence());
}

void SetResult(const Status& status, worker::v1::Report& report) {
  if (status.ok()) return;
  report.mutable_error()->set_code(static_cast<int32_t>(status.code()));
  report.mutable_error()->set_message(Message(status));
}

}  // namespace

Node::Node(World& world, Daemon& daemon, Collectives& collectives, const std::string& name)
    : world_(world),
      daemon_(daemon),
      collectives_(collectives),
      agent_(*this, "", [this](const worker::v1::ConnectRequest& message) { Send(message); }) {
  hello_.set_protocol_version(kProtocolVersion);
  hello_.mutable_worker()->set_name(name);
  Connect();
  Beat();
}

// Faults.

void Node::Kill() {
  world_.Trace([&] { return name() + " ends"; });
  alive_ = false;
  BreakStream();
}

void Node::BreakStream() {
  if (!stream_) return;
  const Status why = absl::UnavailableError("broken");
  world_.After(world_.Latency(), [up = stream_->up, why] {
    if (!up->cut) up->End(why);
  });
  world_.After(world_.Latency(), [down = stream_->down, why] { down->End(why); });
}

void Node::Partition(absl::Duration time) {
  reachable_ = world_.now() + time;
  if (!stream_) return;
  stream_->up->cut = stream_->down->cut = true;
  world_.After(kKeepalive,
               [down = stream_->down] { down->End(absl::UnavailableError("cut off")); });
}

void Node::Corrupt() {
  if (!weights_) return;
  weights_->bits = Mix(weights_->bits, world_.Below(1 << 30));
  weights_->corrupt = true;
}

// The stream.

void Node::Later(absl::Duration delay, std::function<void()> work) {
  world_.After(delay, [this, work = std::move(work)] { Receive(work); });
}

void Node::Receive(std::function<void()> work) {
  if (work) inbox_.push_back(std::move(work));
  if (world_.now() < thaw_) return world_.At(thaw_, [this] { Receive(nullptr); });
  for (; alive_ && !inbox_.empty(); inbox_.pop_front()) inbox_.front()();
}

void Node::Connect() {
  worker::v1::Hello hello = world_.bug == Bug::kHidesRejoinInfo ? hello_ : agent_.Introduce(hello_);
  if (world_.bug == Bug::kMisnamesShard && hello.has_rejoin_info())
    std::ranges::reverse(*hello.mutable_rejoin_info()->mutable_shards());
  if (world_.now() >= reachable_) {
    stream_ =
        daemon_.Accept(hello, [this](const std::string& job) -> std::optional<Referee::Replica> {
          const worker::v1::Hello kept = agent_.Introduce({});
          if (!alive_ || job != job_ || !kept.has_rejoin_info() || !weights_ || copy_unverified_)
            return std::nullopt;
          return Referee::Replica{*weights_, kept.rejoin_info().task().generation()};
        });
  }
  if (!stream_) return Later(world_.UpTo(absl::Seconds(1)), [this] { Connect(); });
  stream_->down->on_message = [this](const worker::v1::ConnectResponse& message) {
    Receive([this, message] { OnMessage(message); });
  };
  stream_->down->on_end = [this](const Status& why) { Receive([this, why] { OnEnd(why); }); };
}

void Node::OnEnd(const Status& why) {
  if (why.ok()) return Kill();
  stream_.reset();
  agent_.OnDisconnected();
  const absl::Duration busy =
      absl::IsDeadlineExceeded(why) ? device_ready_ - world_.now() : absl::ZeroDuration();
  Later(std::max(busy, absl::Milliseconds(100)), [this] { Connect(); });
}

void Node::OnMessage(const worker::v1::ConnectResponse& message) {
  const int64_t before = answers_;
  agent_.OnMessage(message);
  if (world_.bug == Bug::kAppliesRepeats && message.directive().has_decision() &&
      answers_ == before && weights_)
    Settle(message.directive().decision());
}

void Node::Beat() {
  if (draining_ && !agent_.Drain()) return Kill();
  Later(agent_.Beat(), [this] { Beat(); });
}

void Node::Send(const worker::v1::ConnectRequest& message) {
  ++answers_;
  if (stream_) stream_->up->Send(message);
}

// The device.

void Node::Enqueue(Work work) {
  ++answers_;
  device_.push_back(std::move(work));
  if (device_.size() == 1) Later(world_.UpTo(absl::Milliseconds(150)), [this] { Pump(); });
}

void Node::Pump() {
  if (world_.now() < device_ready_) return Later(device_ready_ - world_.now(), [this] { Pump(); });
  Work& work = device_.front();
  if (work.decision) {
    Update(*work.decision);
  } else if (!work.task) {
    weights_.reset();
  } else {
    worker::v1::Report report;
    *report.mutable_task() = work.task->plan.id();
    const std::optional<Status> status = Perform(work, report);
    if (!status) {
      if (!work.waiting) work.waiting.reset(new auto(work.task->rendezvous->Waiting()));
      // The longer it has waited, the less often it looks.
      const absl::Duration pause =
          std::min(kPollInterval + work.waited / 4, absl::Milliseconds(400));
      work.waited += pause;
      return Later(pause, [this] { Pump(); });
    }
    if (work.task->plan.wants_digest() && weights_)
      report.set_digest(weights_->bits + weights_->part.begin + weights_->part.end);
    if (update_checksum_) report.set_update_checksum(*update_checksum_);
    SetResult(*status, report);
    work.task->on_finished(std::move(report));
  }
  ++activity_;
  device_.pop_front();
  if (!device_.empty()) Later(world_.UpTo(absl::Milliseconds(150)), [this] { Pump(); });
}

void Node::Update(const worker::v1::Decision& decision) {
  worker::v1::Decision taken = decision;
  if (world_.bug == Bug::kAppliesAnyVerdict) taken.set_verdict(v1::VERDICT_APPLY);
  if (taken.verdict() != v1::VERDICT_APPLY) return;
  Referee::Require(weights_.has_value(), "a verdict came for no replica");
  world_.referee.OnUpdate(form_.spec(), *weights_, gradient_, taken);
  weights_ = Updated(*weights_, gradient_, taken);
  if (ChecksEveryUpdate(form_.spec())) update_checksum_ = weights_->bits;
  world_.referee.OnReplica(job_, *weights_);
}

std::optional<Status> Node::Perform(Work& work, worker::v1::Report& report) {
  const worker::v1::Plan& plan = work.task->plan;
  copy_unverified_ = plan.form().has_peer_rank() && !plan.form().keep_replica();
  if (plan.has_form()) return Form(work, report);
  Referee::Require(weights_ && job_ == plan.id().job_id(), "a task came for no replica");
  if ((plan.has_train() || plan.has_evaluate()) && std::exchange(data_spoilt_, false))
    return Invalid("the data was changed");
  if (plan.has_train()) return Train(work, report);
  if (plan.has_snapshot()) return Snapshot(work, report);
  if (plan.has_evaluate()) {
    report.mutable_evaluated()->set_weight(1);
    if (plan.evaluate().training_samples() == 0)
      report.mutable_evaluated()->set_loss_sum(static_cast<double>(weights_->bits % 100));
  } else if (plan.has_export_()) {
    report.mutable_saved();
    if (form_.rank() == 0) return Export(plan.export_());
  } else {
    report.mutable_compared();
  }
  return OkStatus();
}

// It may end well on some ranks and badly on others.
std::optional<Status> Node::Meet(Work& work, const Gradient& own) {
  auto& ranks = collectives_[KeyOf(work.task->plan.id())];
  if (work.task->rendezvous->cancelled()) return absl::UnavailableError("the generation has ended");
  ranks.try_emplace(form_.rank(), weights_.value_or(Weights()), own);
  if (world_.stormy && form_.size() > 1 && world_.Below(400) == 0)
    return absl::UnavailableError("a peer was lost");
  return std::ssize(ranks) == form_.size() ? std::optional(OkStatus()) : std::nullopt;
}

std::optional<Status> Node::Form(Work& work, worker::v1::Report& report) {
  const worker::v1::Plan& plan = work.task->plan;
  form_ = plan.form();
  job_ = plan.id().job_id();
  role_ = ParallelRank::Of(form_);
  const int fewest_shards = std::min(role_.dp_size, world_.fewest_shards);
  report.set_fewest_shards(world_.bug == Bug::kClaimsNoRoom ? role_.dp_size : fewest_shards);
  if (form_.spec().workers().shard_optimizer() && !form_.spec().workers().has_shard_copies() &&
      !form_.keep_replica() && !form_.has_peer_rank() && report.fewest_shards() > role_.shards)
    return absl::ResourceExhaustedError("no room for copies");
  if (!form_.keep_replica()) {
    weights_ = Initial(Part::Of(role_));
    update_checksum_.reset();
  }
  Referee::Require(weights_.has_value(), "a worker was told to keep a replica that it lacks");
  if (form_.has_checkpoint()) {
    const Volume::Folder* folder = world_.volume.Find(form_.checkpoint());
    if (folder == nullptr) return absl::DataLossError("the checkpoint is missing");
    weights_ = folder->files.begin()->second;
    weights_->part = Part::Of(role_);
  }
  std::optional<Status> status = Meet(work, {});
  if (status != OkStatus()) return status;
  if (form_.has_peer_rank() && !form_.keep_replica())
    weights_ = collectives_[KeyOf(plan.id())].at(form_.peer_rank()).first;
  Referee::Require(weights_->part == Part::Of(role_), "a rank has another's part of the state");
  world_.referee.OnReplica(job_, *weights_);
  report.mutable_formed()->mutable_defaults()->mutable_data()->set_sequence_length(8);
  report.mutable_formed()->set_samples_per_pass(1);
  report.mutable_formed()->set_data_fingerprint("text");
  return status;
}

std::optional<Status> Node::Train(Work& work, worker::v1::Report& report) {
  const worker::v1::Plan& plan = work.task->plan;
  Referee::Require(plan.train().step() == weights_->step + 1,
                   "step {} was planned for a replica at step {}", plan.train().step(),
                   weights_->step);
  if (world_.straggler == "" && form_.rank() == 0) world_.straggler = name();
  if (!work.own) {
    work.own = Backward(*weights_, plan.train(), role_);
    work.own->miscalculated =
        role_.dp_size > 1 && work.own->samples > 0 && std::exchange(miscalculates_, false);
  }
  const Gradient own = gradient_ = *work.own;
  std::optional<Status> status = Meet(work, own);
  if (status != OkStatus()) return status;
  gradient_ = {.first_sample = own.first_sample};
  const auto& ranks = collectives_[KeyOf(plan.id())];
  for (const auto& [rank, share] : ranks) {
    // A later stage adds only what is wrong with it.
    gradient_.Add(rank < role_.dp_size ? share.second
                                       : Gradient{.bits = share.first.bits - ranks.at(0).first.bits,
                                                  .corrupt = share.first.corrupt,
                                                  .miscalculated = share.second.miscalculated});
  }
  worker::v1::Trained& trained = *report.mutable_trained();
  trained.set_worked(own.samples > 0);
  if (role_.is_last_stage()) {
    trained.mutable_scores()->set_weight(static_cast<double>(own.samples));
    trained.mutable_scores()->set_loss_sum(static_cast<double>(own.samples) *
                                           (weights_->diverged ? 8 : 2));
  }
  trained.set_grad_norm(gradient_.overflowed() ? INFINITY : gradient_.spikes ? 50 : 1);
  if (role_.dp_size > 1)
    trained.set_own_norm(std::sqrt(own.samples) * (own.miscalculated ? 10 : 1));
  trained.mutable_timings()->set_operations(static_cast<double>(own.samples));
  trained.mutable_timings()->set_forward_seconds(static_cast<double>(own.samples) *
                                                 (world_.straggler == name() ? 0.03 : 0.01));
  trained.set_stored_peak(own.peak);
  if (own.overflowed())
    *trained.mutable_fault() = MakeFault(v1::CAUSE_GRADIENT_OVERFLOW, "h.0", own.peak);
  return status;
}

Weights Node::Initial(Part part) const {
  return {.bits = static_cast<uint64_t>(form_.spec().seed()), .part = part};
}

Status Node::Export(const worker::v1::SaveTask& task) {
  Weights whole = role_.parts() == 1 ? *weights_ : Initial({});
  if (!task.average().empty()) {
    const Volume::Folder* folder = world_.volume.Find(task.average(0));
    if (folder == nullptr) return absl::DataLossError("the checkpoint is missing");
    whole = folder->files.begin()->second;
    whole.part = {};
  }
  Referee::Require(whole.step == weights_->step, "an export has the weights of another step");
  return world_.volume.Write(task.staging(), "model", whole);
}

Status Node::Snapshot(const Work& work, worker::v1::Report& report) {
  const worker::v1::SaveTask& task = work.task->plan.snapshot();
  const std::string file = fmt::format("shard-{}", form_.rank());
  report.mutable_saved()->add_shards()->set_file(file);
  // Else memory is tight.
  if (!task.background() || world_.Chance(20))
    return world_.volume.Write(task.staging(), file, *weights_);
  Later(world_.UpTo(absl::Seconds(1)), [=, this, copy = *weights_, written = report,
                                        on_written = work.task->on_written]() mutable {
    if (world_.bug == Bug::kSnapshotsLiveWeights) copy = weights_.value_or(copy);
    SetResult(world_.volume.Write(task.staging(), file, copy), written);
    on_written(written);
  });
  if (world_.bug == Bug::kCommitsUnwritten) return OkStatus();
  report.mutable_saved()->Clear();
  report.mutable_saved()->set_pending(true);
  return OkStatus();
}

}  // namespace halfstep::sim
