// Workers that answer every plan at once, each on a connection of its own, until they are killed.
//
// usage: load_generator HOST:PORT WORKERS [NAME]

#include <grpcpp/create_channel.h>

#include <deque>

#include "common/host.h"
#include "common/spec/protocol.h"
#include "halfstep/v1/worker_service.grpc.pb.h"

namespace halfstep {
namespace {

using Handler = std::function<void()>;

worker::v1::Report Answer(const worker::v1::Plan& plan) {
  worker::v1::Report report;
  *report.mutable_task() = plan.id();
  if (plan.wants_digest()) report.set_digest(1);
  if (plan.has_form()) {
    report.mutable_formed()->set_samples_per_pass(1);
  } else if (plan.has_train()) {
    worker::v1::Trained& trained = *report.mutable_trained();
    trained.mutable_scores()->set_weight(1024);
    trained.mutable_scores()->set_loss_sum(3000);
    trained.set_grad_norm(1);
    trained.set_stored_peak(10'000);
    trained.set_peak_tensor("transformer.h.0.mlp");
    for (int layer = 0; plan.train().wants_segments() && layer < 14; ++layer)
      trained.add_segments()->set_name(fmt::format("transformer.h.{}", layer));
  } else if (plan.has_compare()) {
    report.mutable_compared();
  } else {
    report.mutable_error()->set_code(static_cast<int>(StatusCode::kUnimplemented));
    report.mutable_error()->set_message("it has no weights");
  }
  return report;
}

class FakeWorker {
 public:
  FakeWorker(const std::string& address, const std::string& name, grpc::CompletionQueue& queue) {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    stub_ = v1::WorkerService::NewStub(
        grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments));
    worker::v1::Hello& hello = *outbox_.emplace_back().mutable_hello();
    hello.set_protocol_version(kProtocolVersion);
    hello.mutable_worker()->set_name(name);
    stream_ = stub_->AsyncConnect(&context_, &queue, &on_started_);
  }

  void Beat() {
    worker::v1::ConnectRequest message;
    message.mutable_heartbeat();
    Send(std::move(message));
  }

 private:
  void Send(worker::v1::ConnectRequest message) {
    outbox_.push_back(std::move(message));
    if (outbox_.size() == 1) stream_->Write(outbox_.front(), &on_written_);
  }

  std::unique_ptr<v1::WorkerService::Stub> stub_;
  grpc::ClientContext context_;
  std::unique_ptr<
      grpc::ClientAsyncReaderWriter<worker::v1::ConnectRequest, worker::v1::ConnectResponse>>
      stream_;
  worker::v1::ConnectResponse incoming_;
  std::deque<worker::v1::ConnectRequest> outbox_;
  Handler on_started_ = [this] {
    stream_->Write(outbox_.front(), &on_written_);
    stream_->Read(&incoming_, &on_read_);
  };
  Handler on_written_ = [this] {
    outbox_.pop_front();
    if (!outbox_.empty()) stream_->Write(outbox_.front(), &on_written_);
  };
  Handler on_read_ = [this] {
    if (incoming_.directive().has_plan()) {
      worker::v1::ConnectRequest message;
      *message.mutable_report() = Answer(incoming_.directive().plan());
      Send(std::move(message));
    }
    stream_->Read(&incoming_, &on_read_);
  };
};

}  // namespace
}  // namespace halfstep

int main(int argc, char** argv) {
  HS_CHECK(argc == 3 || argc == 4);
  halfstep::RaiseFileLimit();
  grpc::CompletionQueue queue;
  std::deque<halfstep::FakeWorker> workers;
  for (int number = 0; number < std::stoi(argv[2]); ++number)
    workers.emplace_back(argv[1], fmt::format("{}-{}", argc == 4 ? argv[3] : "load", number),
                         queue);
  for (auto beat = std::chrono::system_clock::now();;) {
    void* tag = nullptr;
    bool ok = false;
    if (queue.AsyncNext(&tag, &ok, beat) == grpc::CompletionQueue::GOT_EVENT) {
      if (!ok) std::_Exit(1);
      (*static_cast<halfstep::Handler*>(tag))();
    }
    if (std::chrono::system_clock::now() < beat) continue;
    beat += std::chrono::milliseconds(500);
    for (halfstep::FakeWorker& worker : workers) worker.Beat();
  }
}
