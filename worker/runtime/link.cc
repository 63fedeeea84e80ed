#include "worker/runtime/link.h"

#include <grpcpp/client_context.h>

#include <mutex>

#include "common/process/channel.h"
#include "common/process/log.h"
#include "halfstep/v1/worker_service.grpc.pb.h"

namespace halfstep {

struct Link::State {
  Address coordinator;
  std::shared_ptr<grpc::Channel> channel;
  std::mutex mutex;  // gRPC allows one write at a time.
  grpc::ClientReaderWriter<v1::ConnectRequest, v1::ConnectResponse>* stream = nullptr;
};

Link::Link(Address coordinator) : state_(std::make_unique<State>()) {
  state_->channel = OpenChannel(coordinator, kWorkerKeepalive);
  state_->coordinator = std::move(coordinator);
}

Link::~Link() = default;

Status Link::Serve(const v1::Hello& hello,
                   const std::function<void(const v1::ConnectResponse&)>& receive) {
  const std::string address = state_->coordinator.ToString();
  for (std::chrono::seconds patience(3);
       !state_->channel->WaitForConnected(std::chrono::system_clock::now() + patience);
       patience = std::chrono::minutes(1)) {
    Log(Severity::kWarning, "cannot reach a coordinator at {}; still trying", address);
  }
  grpc::ClientContext context;
  const auto stream = v1::WorkerService::NewStub(state_->channel)->Connect(&context);
  v1::ConnectRequest first;
  *first.mutable_hello() = hello;
  stream->Write(first);
  const auto publish = [&](decltype(State::stream) current) {
    const std::lock_guard lock(state_->mutex);
    state_->stream = current;
  };
  publish(stream.get());
  for (v1::ConnectResponse message; stream->Read(&message);) {
    if (message.has_welcome()) Log(Severity::kInfo, "joined the coordinator at {}", address);
    receive(message);
  }
  publish(nullptr);
  return Annotate(FromGrpc(stream->Finish()), fmt::format("the coordinator at {}", address));
}

bool Link::connected() {
  const std::lock_guard lock(state_->mutex);
  return state_->stream != nullptr;
}

void Link::Send(const v1::ConnectRequest& message) {
  const std::lock_guard lock(state_->mutex);
  if (state_->stream != nullptr) state_->stream->Write(message);
}

}  // namespace halfstep
