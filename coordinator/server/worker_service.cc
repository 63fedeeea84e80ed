#include <deque>
#include <mutex>
#include <optional>
#include <thread>
#include <unordered_map>

#include "common/process/channel.h"
#include "coordinator/server/event_loop.h"
#include "coordinator/server/services.h"
#include "halfstep/v1/worker_service.grpc.pb.h"

namespace halfstep::coordinator {
namespace {

constexpr size_t kMaxLifeKeyBytes = 64;

// A completion queue's tag, which is called once and then deleted.
using Continuation = std::function<void(bool ok)>;

// The connected workers, by their Hello's `life_key`. Only the completion queue's thread uses it.
using LifeKeys = std::unordered_map<std::string, WorkerId>;

// One worker's stream. Its pending operations own it, and so does the event loop while it is a
// member.
class WorkerStream final : public WorkerLink, public std::enable_shared_from_this<WorkerStream> {
 public:
  WorkerStream(EventLoop& loop, CallAuthorizer& authorizer, LifeKeys& life_keys, WorkerId id)
      : loop_(loop), authorizer_(authorizer), life_keys_(life_keys), id_(id) {}

  void Accept(v1::WorkerService::AsyncService& service, grpc::ServerCompletionQueue* queue,
              std::function<void()> accept_next) {
    service.RequestConnect(&call_, &stream_, queue, queue,
                           Then([this, accept_next = std::move(accept_next)](bool ok) {
                             if (!ok) return;
                             accept_next();
                             const Status account = authorizer_.CheckAccount(call_);
                             if (!account.ok()) return Close(account);
                             if (IsAllowed()) Read();
                           }));
  }

  void Send(std::shared_ptr<const worker::v1::ConnectResponse> message) override {
    const std::lock_guard lock(mutex_);
    if (closed_ || farewell_) return;
    outbox_.push_back(std::move(message));
    if (outbox_.size() == 1) Write();
  }

  void Close(const Status& status) override {
    const std::lock_guard lock(mutex_);
    if (closed_ || farewell_) return;
    farewell_ = status;
    if (outbox_.empty()) Write();
  }

  void Cancel() override { call_.TryCancel(); }

 private:
  void* Then(Continuation next) {
    return new Continuation(
        [self = shared_from_this(), next = std::move(next)](bool ok) { next(ok); });
  }

  bool IsAllowed() {
    Status status = authorizer_.Check(call_, Role::kWorker).status();
    // A worker that serves one job alone needs only the token of someone who may change that job.
    if (absl::IsPermissionDenied(status) && (!greeted_ || job_folder_)) {
      const StatusOr<Caller> caller = authorizer_.Check(call_, Role::kSubmitter);
      if (caller.ok() &&
          (!greeted_ || caller->owner.empty() || IsWithin(*job_folder_, HomeOf(caller->owner))))
        status = OkStatus();
    }
    if (!status.ok()) Close(status);
    return status.ok();
  }

  void Read() {
    stream_.Read(&incoming_, Then([this](bool ok) { OnRead(ok); }));
  }

  void OnRead(bool ok) {
    if (!ok) {
      std::unique_lock lock(mutex_);
      // A client that has only stopped writing waits for a status, and gRPC sends none by itself.
      if (const bool is_finishing = farewell_ && outbox_.empty(); !is_finishing) Cancel();
      closed_ = true;
      lock.unlock();
      return OnLost();
    }
    if ((incoming_.has_heartbeat() || incoming_.has_sign_of_life()) && !IsAllowed())
      return OnLost();
    if (greeted_) {
      loop_.OnWorkerMessage(id_, std::move(incoming_));
    } else if (incoming_.has_hello()) {
      greeted_ = true;
      if (const v1::Worker& worker = incoming_.hello().worker(); worker.has_job_folder())
        job_folder_ = worker.job_folder();
      if (!IsAllowed()) return;
      life_key_ = incoming_.hello().life_key().substr(0, kMaxLifeKeyBytes);
      if (!life_key_.empty()) life_keys_[life_key_] = id_;
      loop_.OnWorkerJoined(id_, shared_from_this(), incoming_.hello(),
                           PeerAddress(call_.peer()).value_or(Address()).host);
    } else if (incoming_.has_sign_of_life()) {
      // Any message ends a worker's silence, and an empty one says nothing more.
      if (const auto worker = life_keys_.find(incoming_.sign_of_life()); worker != life_keys_.end())
        loop_.OnWorkerMessage(worker->second, {});
    } else {
      return Close(Invalid("a worker's first message must be Hello"));
    }
    Read();
  }

  void OnLost() {
    // The worker's next stream may have taken the key already.
    if (const auto entry = life_keys_.find(life_key_);
        entry != life_keys_.end() && entry->second == id_)
      life_keys_.erase(entry);
    loop_.OnWorkerLost(id_);
  }

  // With mutex_ held. A write that fails makes the read fail too.
  void Write() {
    if (outbox_.empty()) return stream_.Finish(ToGrpc(*farewell_), Then([](bool /*ok*/) {}));
    stream_.Write(*outbox_.front(), Then([this](bool ok) {
      const std::lock_guard lock(mutex_);
      outbox_.pop_front();
      closed_ |= !ok;
      if (!closed_ && (!outbox_.empty() || farewell_)) Write();
    }));
  }

  EventLoop& loop_;
  CallAuthorizer& authorizer_;
  LifeKeys& life_keys_;
  const WorkerId id_;
  grpc::ServerContext call_;
  grpc::ServerAsyncReaderWriter<worker::v1::ConnectResponse, worker::v1::ConnectRequest> stream_{
      &call_};
  worker::v1::ConnectRequest incoming_;
  bool greeted_ = false;
  std::optional<std::string> job_folder_;  // As in its Hello.
  std::string life_key_;
  std::mutex mutex_;
  std::deque<std::shared_ptr<const worker::v1::ConnectResponse>>
      outbox_;                      // The front is being written.
  std::optional<Status> farewell_;  // Follows the outbox.
  bool closed_ = false;
};

// On a queue of its own, because the threads behind gRPC 1.51's callback API nap for 100 ms after
// a quiet second, which would hold up the barrier of any longer step.
class QueuedWorkerService final : public WorkerService {
 public:
  QueuedWorkerService(EventLoop& loop, CallAuthorizer& authorizer, grpc::ServerBuilder& builder)
      : loop_(loop),
        authorizer_(authorizer),
        queue_(builder.RegisterService(&service_).AddCompletionQueue()) {}

  ~QueuedWorkerService() override { Stop(); }

  void Start() override {
    AcceptNext();
    thread_ = std::jthread([this] { Drain(); });
  }

  void Stop() override {
    {
      const std::lock_guard lock(mutex_);
      if (stopping_) return;
      stopping_ = true;
    }
    queue_->Shutdown();
    thread_.joinable() ? thread_.join() : Drain();
  }

 private:
  void AcceptNext() {
    std::make_shared<WorkerStream>(loop_, authorizer_, life_keys_, ++last_id_)
        ->Accept(service_, queue_.get(), [this] { AcceptNext(); });
  }

  void Drain() {
    void* tag = nullptr;
    for (bool ok = false; queue_->Next(&tag, &ok);) {
      const std::unique_ptr<Continuation> continuation(static_cast<Continuation*>(tag));
      const std::lock_guard lock(mutex_);
      if (!stopping_) (*continuation)(ok);  // Nothing may be started on a queue that is shut down.
    }
  }

  EventLoop& loop_;
  CallAuthorizer& authorizer_;
  v1::WorkerService::AsyncService service_;
  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  LifeKeys life_keys_;
  WorkerId last_id_ = 0;
  std::mutex mutex_;
  bool stopping_ = false;
  std::jthread thread_;
};

}  // namespace

std::unique_ptr<WorkerService> WorkerService::Register(EventLoop& loop, CallAuthorizer& authorizer,
                                                       grpc::ServerBuilder& builder) {
  return std::make_unique<QueuedWorkerService>(loop, authorizer, builder);
}

}  // namespace halfstep::coordinator
