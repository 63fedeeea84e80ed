#include "coordinator/cluster/worker_registry.h"

#include <algorithm>

#include "common/spec/engines.h"
#include "common/spec/protocol.h"
#include "common/spec/spec.h"
#include "common/text.h"

namespace halfstep::coordinator {
namespace {

v1::Worker CleanCopy(const v1::Worker& given) {
  constexpr size_t kMaxLabelBytes = 200;
  constexpr size_t kMaxFolderBytes = 1024;
  const auto label = [](const std::string& text) {
    return Abridge(Printable(text), kMaxLabelBytes);
  };
  v1::Worker info;
  info.set_name(label(given.name()));
  info.set_device_kind(label(given.device_kind()));
  info.set_device(label(given.device()));
  info.set_device_reason(label(given.device_reason()));
  info.set_version(label(given.version()));
  if (!given.device_id().empty()) info.set_device_id(label(given.device_id()));
  if (!given.node().empty()) info.set_node(label(given.node()));
  if (given.has_job_folder()) info.set_job_folder(Abridge(given.job_folder(), kMaxFolderBytes));
  if (!given.has_job_folder() || !given.engine().empty())
    info.set_engine(given.engine() == kTransformersEngine ? kTransformersEngine : kNativeEngine);
  return info;
}

bool Covers(const v1::Worker& cordon, const v1::Worker& worker) {
  return cordon.name() == worker.name() ||
         (cordon.has_device_id() && cordon.device_id() == worker.device_id());
}

}  // namespace

Status WorkerRegistry::CheckInvariants() const {
  for (const auto& [id, worker] : workers_) {
    if (worker.cordoned() != IsCordoned(worker))
      return absl::InternalError("a worker's mark does not fit the cordons");
  }
  return OkStatus();
}

bool WorkerRegistry::IsCordoned(const v1::Worker& worker) const {
  return std::ranges::any_of(cordons_.workers(),
                             [&](const v1::Worker& cordon) { return Covers(cordon, worker); });
}

bool WorkerRegistry::HasNamesake(WorkerId id) const {
  const std::string& name = workers_.at(id).name();
  return std::ranges::any_of(workers_, [&](const auto& entry) {
    return entry.first != id && entry.second.name() == name;
  });
}

Status WorkerRegistry::Add(WorkerId id, const worker::v1::Hello& hello) {
  if (hello.protocol_version() != kProtocolVersion) {
    return Error(
        StatusCode::kFailedPrecondition,
        "the worker speaks protocol {}, and the coordinator {}; run the same release on both",
        hello.protocol_version(), kProtocolVersion);
  }
  if (std::ssize(workers_) >= kMaxWorkers)
    return Error(StatusCode::kResourceExhausted, "{} workers are connected, which is the limit",
                 kMaxWorkers);
  v1::Worker& worker = workers_[id] = CleanCopy(hello.worker());
  if (IsCordoned(worker)) worker.set_cordoned(true);
  silences_[id] = {};
  return OkStatus();
}

v1::Worker WorkerRegistry::Remove(WorkerId id) {
  silences_.erase(id);
  return std::move(workers_.extract(id).mapped());
}

bool WorkerRegistry::OnMessage(WorkerId id, const worker::v1::ConnectRequest& message) {
  silences_.at(id) = {};
  if (!message.heartbeat().draining() || workers_.at(id).draining()) return false;
  workers_.at(id).set_draining(true);
  return true;
}

std::vector<WorkerId> WorkerRegistry::OnTick(absl::Duration elapsed, absl::Duration timeout) {
  std::vector<WorkerId> silent;
  for (auto& [id, silence] : silences_) {
    silence += elapsed;
    if (silence > timeout) silent.push_back(id);
  }
  return silent;
}

StatusOr<std::vector<WorkerId>> WorkerRegistry::Cordon(const v1::CordonWorkerRequest& request) {
  v1::Worker target;
  target.set_name(request.worker());
  const auto named = std::ranges::find(workers_, request.worker(),
                                       [](const auto& entry) { return entry.second.name(); });
  if (named != workers_.end() && named->second.has_device_id())
    target.set_device_id(named->second.device_id());
  if (named == workers_.end() && !IsCordoned(target)) {
    return Error(StatusCode::kNotFound, "no worker is named \"{}\"; `halfstep workers` shows them",
                 request.worker());
  }
  auto& cordons = *cordons_.mutable_workers();
  if (request.lift()) {
    cordons.erase(std::remove_if(cordons.begin(), cordons.end(),
                                 [&](const v1::Worker& cordon) { return Covers(cordon, target); }),
                  cordons.end());
  } else if (!IsCordoned(target)) {
    if (cordons.size() >= kMaxWorkers)
      return Error(StatusCode::kResourceExhausted, "{} workers are cordoned, which is the limit",
                   kMaxWorkers);
    *cordons.Add() = target;
  }
  std::vector<WorkerId> cordoned;
  for (auto& [id, worker] : workers_) {
    if (IsCordoned(worker) == worker.cordoned()) continue;
    request.lift() ? worker.clear_cordoned() : worker.set_cordoned(true);
    if (!request.lift()) cordoned.push_back(id);
  }
  return cordoned;
}

}  // namespace halfstep::coordinator
