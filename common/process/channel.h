// gRPC set-up that clients and servers share.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/support/status.h>

#include <memory>

#include "common/process/address.h"
#include "common/process/credentials.h"
#include "common/status.h"

namespace halfstep {

// An end pings a quiet connection at this interval, and drops it if no answer comes in time.
struct Keepalive {
  int interval_milliseconds = 20'000;
  int timeout_milliseconds = 40'000;
};
// A worker must notice a dead coordinator while its successor is still waiting.
inline constexpr Keepalive kWorkerKeepalive = {4000, 6000};

// The trailer of a call that was refused for its rate.
inline constexpr const char* kRetryTrailer = "retry-after-ms";

// A gRPC channel to a coordinator, with its token. The channel uses TLS if there is a CA file. It
// also uses TLS, with the system's CAs, rather than send a token off this machine in the clear.
class Channel {
 public:
  // Reads the files of `credentials` and makes a channel to `coordinator`, without waiting for a
  // connection.
  static StatusOr<Channel> Open(const Address& coordinator, const Credentials& credentials,
                                Keepalive keepalive = {});

  const std::shared_ptr<grpc::Channel>& grpc() const { return channel_; }
  // Adds the token to `call`, after reading the token file anew if it can be read.
  void Sign(grpc::ClientContext& call);
  // Converts `status`, and says what to check if the coordinator could not be reached or refused
  // the token.
  Status Explain(const grpc::Status& status) const;

 private:
  Channel() = default;
  Status ReadToken();

  std::shared_ptr<grpc::Channel> channel_;
  std::string address_;
  Credentials credentials_;
  std::string token_;
  bool uses_tls_ = false;
};

// Parses `peer`, gRPC's name for the other end of a call, such as "ipv4:10.0.0.7:4711" or
// "ipv6:%5B::1%5D:4711".
StatusOr<Address> PeerAddress(const std::string& peer);

// Sends gRPC's own messages to our log if `keep` is true, and otherwise drops them.
void RouteGrpcLog(bool keep);

// Converts `status` to gRPC's type.
grpc::Status ToGrpc(const Status& status);
// Converts `status` from gRPC's type.
Status FromGrpc(const grpc::Status& status);

}  // namespace halfstep
