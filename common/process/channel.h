// gRPC set-up that clients and servers share.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/support/status.h>

#include <memory>

#include "common/process/address.h"
#include "common/status.h"

namespace halfstep {

// An end pings a quiet connection at this interval, and drops it if no answer comes in time.
struct Keepalive {
  int interval_milliseconds = 20'000;
  int timeout_milliseconds = 40'000;
};
// A worker must notice a dead coordinator while its successor is still waiting.
inline constexpr Keepalive kWorkerKeepalive = {4000, 6000};

std::shared_ptr<grpc::Channel> OpenChannel(const Address& coordinator, Keepalive keepalive = {});

grpc::Status ToGrpc(const Status& status);
Status FromGrpc(const grpc::Status& status);

}  // namespace halfstep
