#include "common/process/channel.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include "common/text.h"

namespace halfstep {

std::shared_ptr<grpc::Channel> OpenChannel(const Address& coordinator, Keepalive keepalive) {
  grpc::ChannelArguments arguments;
  // An http_proxy that is set for downloads would otherwise swallow traffic inside the cluster.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, keepalive.interval_milliseconds);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, keepalive.timeout_milliseconds);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // gRPC's own back-off grows to two minutes, long after a restarted coordinator is back.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  return grpc::CreateCustomChannel(coordinator.ToString(), grpc::InsecureChannelCredentials(),
                                   arguments);
}

grpc::Status ToGrpc(const Status& status) {
  // A message travels in a header, and clients refuse headers over 8 KiB.
  constexpr size_t kMostMessageBytes = 2000;
  return {static_cast<grpc::StatusCode>(status.code()),
          Abridge(Printable(Message(status)), kMostMessageBytes)};
}

Status FromGrpc(const grpc::Status& status) {
  return {static_cast<StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace halfstep
