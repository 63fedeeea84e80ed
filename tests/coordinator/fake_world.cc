#include "tests/coordinator/fake_world.h"

#include "common/overloaded.h"

namespace halfstep::coordinator {

void FakeWorld::Restart(bool loses_unsynced) {
  while (!workers.empty()) Disconnect(workers.begin()->first);
  if (loses_unsynced) {
    store_.Lose(store_.unsynced());
    events.resize(store_.History("job-1").size());
  }
  Context context{now};
  cluster_.emplace(context, Sandbox{"/volume"}, store_.Load(), Timeouts(), "", limits);
  CarryOut(context);
}

void FakeWorld::Tell(const std::function<void(Cluster&, Context&)>& event) {
  Context context{now};
  event(*cluster_, context);
  CarryOut(context);
}

void FakeWorld::Pass(absl::Duration time) {
  for (const absl::Time end = now + time; now < end;) {
    now += absl::Milliseconds(500);
    for (WorkerId id = 1; id <= last_worker_; ++id) {
      if (!workers.contains(id) || workers[id].silent) continue;
      worker::v1::ConnectRequest message;
      *message.mutable_heartbeat() = workers[id].heartbeat;
      Say(id, message);
    }
    Tell([](Cluster& core, Context& context) { core.OnTick(context); });
  }
}

// Workers.

FakeWorld::Worker FakeWorld::NextWorker(const std::string& kind) const {
  Worker worker;
  worker.hello.set_protocol_version(kProtocolVersion);
  worker.hello.mutable_worker()->set_name(fmt::format("w{}", last_worker_ + 1));
  worker.hello.mutable_worker()->set_device_kind(kind);
  return worker;
}

WorkerId FakeWorld::Join(const std::string& kind, const std::string& node) {
  Worker worker = NextWorker(kind);
  worker.hello.mutable_worker()->set_node(node);
  return Connect(std::move(worker));
}

WorkerId FakeWorld::JoinAsScript(const std::string& folder) {
  Worker worker = NextWorker("cpu");
  worker.hello.mutable_worker()->set_job_folder(folder);
  return Connect(std::move(worker));
}

WorkerId FakeWorld::Reconnect(WorkerId old, const worker::v1::RejoinInfo* claimed) {
  return Connect(disconnected_.at(old), claimed);
}

WorkerId FakeWorld::Connect(Worker worker, const worker::v1::RejoinInfo* claimed) {
  const WorkerId id = ++last_worker_;
  worker::v1::Hello hello = worker.hello;
  if (const auto rejoin_info = worker.session.rejoin_info())
    *hello.mutable_rejoin_info() = *rejoin_info;
  if (claimed != nullptr) *hello.mutable_rejoin_info() = *claimed;
  worker.deaf = worker.silent = false;
  workers[id] = std::move(worker);
  testing::Must(Do([&](Cluster& core, Context& context) {
    return core.OnWorkerJoined(context, id, hello, "");
  }));
  return id;
}

void FakeWorld::Disconnect(WorkerId id) {
  Worker& worker = disconnected_[id] = std::move(workers.extract(id).mapped());
  worker.session.OnDisconnected();
  worker.plan.reset();
}

void FakeWorld::Lose(WorkerId id) {
  Disconnect(id);
  Tell([&](Cluster& core, Context& context) { core.OnWorkerLost(context, id); });
}

void FakeWorld::Drain(WorkerId id) {
  workers.at(id).heartbeat.set_draining(true);
  Pass(absl::Milliseconds(1));
}

void FakeWorld::Say(WorkerId id, const worker::v1::ConnectRequest& message) {
  Tell([&](Cluster& core, Context& context) { core.OnWorkerMessage(context, id, message); });
}

// Commands.

StatusOr<v1::SubmitJobResponse> FakeWorld::TrySubmit(const std::string& changes,
                                                     const std::string& key,
                                                     const std::string& folder) {
  v1::SubmitJobRequest request;
  *request.mutable_spec() = testing::SpecWith(changes);
  request.set_idempotency_key(key);
  request.set_folder(folder);
  return Do([&](Cluster& core, Context& context) { return core.Submit(context, request); });
}

Status FakeWorld::Cancel(const std::string& id, bool skip_checkpoint) {
  return Order(&Cluster::Cancel, fmt::format("job: '{}' skip_checkpoint: {}", id, skip_checkpoint));
}

Status FakeWorld::Resume(const std::string& id, const std::string& changes) {
  v1::ResumeJobRequest request;
  request.set_job(id);
  *request.mutable_spec() = testing::SpecWith(changes);
  return Do(
      [&](Cluster& core, Context& context) { return core.Resume(context, request).status(); });
}

// Tasks.

worker::v1::Report FakeWorld::Finish(WorkerId id) {
  Worker& worker = workers.at(id);
  const worker::v1::Plan task = std::exchange(worker.plan, std::nullopt).value();
  worker::v1::Report report;
  *report.mutable_task() = task.id();
  if (task.has_form()) {
    testing::MergeText("samples_per_pass: 256 parameters: 250 checkpoint_bytes: 3000",
                       *report.mutable_formed());
    if (!task.form().spec().has_script())
      report.mutable_formed()->mutable_defaults()->mutable_data()->set_sequence_length(8);
    report.mutable_formed()->set_data_fingerprint(fingerprint);
    report.mutable_formed()->set_valid_fingerprint(valid_fingerprint);
    report.mutable_formed()->set_guessing_loss(5);
    if (!task.form().keep_replica()) {
      worker.digest = 0;
      worker.update_checksum.reset();
      worker.damaged = false;
    }
  } else if (task.has_train()) {
    report.mutable_trained()->mutable_scores()->set_weight(8);
    report.mutable_trained()->set_stored_peak(10'000);
    if (spoil) spoil(id, task.train(), *report.mutable_trained());
  } else if (task.has_probe()) {
    report.mutable_probed();
  } else if (task.has_compare()) {
    report.mutable_compared();
  } else if (task.evaluate().training_samples() > 0) {
    report.mutable_evaluated()->set_weight(1);
    report.mutable_evaluated()->set_loss_sum(checked_loss);
  } else if (task.has_evaluate()) {
    const int64_t step = job(task.id().job_id()).progress().step();
    report.mutable_evaluated()->set_weight(8);
    report.mutable_evaluated()->set_loss_sum(validation_loss ? validation_loss(step) : 0);
  } else if (slow_disk && task.snapshot().background()) {
    report.mutable_saved()->set_pending(true);
    writing_.emplace_back(id, task.id());
  } else {
    report.mutable_saved()->add_shards()->set_file("shard");
  }
  if (worker.update_checksum) report.set_update_checksum(*worker.update_checksum);
  report.set_state_damaged(worker.damaged);
  if (task.wants_digest()) report.set_digest(worker.digest);
  return report;
}

void FakeWorld::Report(WorkerId id, const worker::v1::Report& report) {
  workers.at(id).session.OnFinished(report);
  worker::v1::ConnectRequest message;
  *message.mutable_report() = report;
  Say(id, message);
}

void FakeWorld::Fail(WorkerId id, StatusCode code) {
  worker::v1::Report report = Finish(id);
  report.mutable_error()->set_code(static_cast<int>(code));
  report.mutable_error()->set_message("planted");
  Report(id, report);
}

void FakeWorld::FinishWriting(const Status& status) {
  for (const auto& [id, task] : std::exchange(writing_, {})) {
    worker::v1::ConnectRequest message;
    worker::v1::Report& report = *message.mutable_written();
    *report.mutable_task() = task;
    report.mutable_saved()->add_shards()->set_file("shard");
    if (!status.ok()) report.mutable_error()->set_message(Message(status));
    Say(id, message);
  }
}

void FakeWorld::RunUntil(const std::function<bool()>& stop) {
  for (bool busy = true; busy;) {
    busy = false;
    for (WorkerId id = 1; id <= last_worker_; ++id) {
      if (!workers.contains(id)) continue;
      if (stop()) return;
      if (!workers[id].plan) continue;
      busy = true;
      Report(id, Finish(id));
    }
  }
}

void FakeWorld::RunToStep(int64_t step) {
  RunUntil([&] {
    return workers.begin()->second.plan.value_or(worker::v1::Plan()).train().step() == step;
  });
}

std::string FakeWorld::Warnings() const {
  std::string text;
  for (const v1::Event& event : events) {
    if (event.has_warning()) text += event.warning().message() + "\n";
  }
  return text;
}

// Effects.

void FakeWorld::Deliver(const Send& send) {
  const worker::v1::Directive& directive = send.message.directive();
  if (directive.has_plan() && !directive.plan().has_probe()) {
    const worker::v1::TaskId& task = directive.plan().id();
    EXPECT_EQ(saved_generations_.at(task.job_id()), task.generation())
        << "sent before it was saved";
  }
  for (const WorkerId id : send.to) {
    Worker& worker = workers.at(id);
    if (worker.deaf) continue;
    for (const protocol::Effect& effect : worker.session.OnDirective(directive)) {
      std::visit(Overloaded{[&](const protocol::Settle& settle) {
                              if (settle.decision.verdict() == v1::VERDICT_APPLY)
                                worker.applied.push_back(settle.decision.step());
                            },
                            [&](const protocol::Run& run) { worker.plan = run.plan; },
                            [&](const auto& /*end*/) { worker.plan.reset(); }},
                 effect);
    }
  }
}

FolderContents FakeWorld::Scan(const OpenFolder& open) {
  std::erase_if(disk, [&](const auto& entry) {
    return !open.tentative && entry.second.state().step() > open.last_step.value_or(INT64_MAX);
  });
  FolderContents contents{.free_bytes = free_bytes,
                          .has_model = disk.contains(open.folder.model())};
  for (const auto& [path, manifest] : disk) {
    if (path == open.folder.checkpoint(manifest.state().step()) &&
        manifest.state().step() <= open.last_step.value_or(INT64_MAX))
      contents.checkpoints[manifest.state().step()] = manifest;
  }
  return contents;
}

void FakeWorld::CarryOut(Context& context) {
  testing::Must(cluster_->CheckInvariants());
  std::vector<std::function<void(Cluster&, Context&)>> answers;
  Batch batch;
  for (Effect& effect : context.effects) {
    std::visit(Overloaded{[&](const Send& send) { Deliver(send); },
                          [&](const Dismiss& dismiss) {
                            dismissals[dismiss.worker] = dismiss.why;
                            Disconnect(dismiss.worker);
                          },
                          [&](const SaveJob& save) {
                            saved_generations_[save.record.job().id()] = save.record.generation();
                          },
                          [&](const AppendEvent& append) { events.push_back(append.event); },
                          [&](const OpenFolder& open) {
                            answers.emplace_back([&](Cluster& core, Context& next) {
                              core.OnFolderOpened(next, open.job_id, Scan(open));
                            });
                          },
                          [&](const Commit& commit) {
                            disk[commit.destination] =
                                commit.manifest.value_or(store::v1::Manifest());
                            answers.emplace_back([&](Cluster& core, Context& next) {
                              core.OnCommitted(next, commit.job_id, OkStatus());
                            });
                          },
                          [&](const Retire& retire) { disk.erase(retire.from); },
                          [](const auto& /*write*/) {}},
               effect);
    batch.Take(effect);
  }
  const bool sync = batch.durable();
  store_.Write(std::move(batch), sync);
  for (const auto& answer : answers) Tell(answer);
}

}  // namespace halfstep::coordinator
