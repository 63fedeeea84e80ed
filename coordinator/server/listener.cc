#include "coordinator/server/listener.h"

#include <grpcpp/resource_quota.h>

#include "common/process/channel.h"

namespace halfstep::coordinator {
namespace {

constexpr int kMaxStreamsPerConnection = 1024;
constexpr int kMaxThreads = 2048;  // Each call but a worker's takes one.

}  // namespace

StatusOr<std::unique_ptr<grpc::Server>> Listen(grpc::ServerBuilder& builder,
                                               const Certificate& certificate, Address& address) {
  // Otherwise a second coordinator could bind the same port, and take half of the workers.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, Keepalive().interval_milliseconds);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, Keepalive().timeout_milliseconds);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kWorkerKeepalive.interval_milliseconds / 2);
  // A fixed window, since to measure it would take a ping for nearly every report.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 4 << 20);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxStreamsPerConnection);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 10'000);
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMaxThreads));
  int port = 0;
  builder.AddListeningPort(address.ToString(), certificate.Credentials(), &port);
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr) {
    return Error(StatusCode::kUnavailable,
                 "cannot listen on {}; the port may be in use, so choose another with --listen",
                 address.ToString());
  }
  address.port = port;
  return server;
}

}  // namespace halfstep::coordinator
