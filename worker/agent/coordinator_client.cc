#include "worker/agent/coordinator_client.h"

#include <grpcpp/client_context.h>

#include <atomic>
#include <mutex>

#include "common/process/channel.h"
#include "common/process/log.h"
#include "halfstep/v1/worker_service.grpc.pb.h"

namespace halfstep {

struct CoordinatorClient::State {
  Address coordinator;
  Credentials credentials;
  std::atomic<bool> welcomed = false;
  std::mutex mutex;  // gRPC allows one write at a time.
  grpc::ClientReaderWriter<worker::v1::ConnectRequest, worker::v1::ConnectResponse>* stream =
      nullptr;
};

CoordinatorClient::CoordinatorClient(Address coordinator, Credentials credentials)
    : state_(std::make_unique<State>()) {
  RouteGrpcLog(false);
  state_->credentials = std::move(credentials);
  state_->coordinator = std::move(coordinator);
}

CoordinatorClient::~CoordinatorClient() = default;

Status CoordinatorClient::Serve(
    const worker::v1::Hello& hello,
    const std::function<void(const worker::v1::ConnectResponse&)>& receive) {
  const std::string address = state_->coordinator.ToString();
  HS_ASSIGN_OR_RETURN(Channel channel,
                      Channel::Open(state_->coordinator, state_->credentials, kWorkerKeepalive));
  grpc::ClientContext context;
  channel.Sign(context);
  const auto stream = v1::WorkerService::NewStub(channel.grpc())->Connect(&context);
  worker::v1::ConnectRequest first;
  *first.mutable_hello() = hello;
  stream->Write(first);
  const auto publish = [&](decltype(State::stream) current) {
    const std::lock_guard lock(state_->mutex);
    state_->stream = current;
  };
  publish(stream.get());
  for (worker::v1::ConnectResponse message; stream->Read(&message);) {
    if (!state_->welcomed.exchange(true))
      Log(Severity::kInfo, "joined the coordinator at {}", address);
    receive(message);
  }
  publish(nullptr);
  const grpc::Status ended = stream->Finish();
  if (!state_->welcomed.exchange(false)) return channel.Explain(ended);
  return Annotate(FromGrpc(ended), fmt::format("lost the coordinator at {}", address));
}

bool CoordinatorClient::connected() const { return state_->welcomed; }

void CoordinatorClient::Send(const worker::v1::ConnectRequest& message) {
  const std::lock_guard lock(state_->mutex);
  if (state_->stream != nullptr) state_->stream->Write(message);
}

}  // namespace halfstep
