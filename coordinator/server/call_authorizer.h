#pragma once

#include <absl/synchronization/notification.h>
#include <grpcpp/server_context.h>

#include "coordinator/access/authorizer.h"

namespace halfstep::coordinator {

// Puts gRPC calls before an Authorizer, whose methods of the same names say the rest. Any thread
// may call.
class CallAuthorizer {
 public:
  // `authorizer` must outlive this.
  explicit CallAuthorizer(Authorizer& authorizer) : authorizer_(authorizer) {}

  // Records the `address` that the server listens on. The checks of an account wait for this call.
  void OnListening(const Address& address);

  // A call that is over the rate limit gets the trailer that says how long to wait.
  StatusOr<Caller> Admit(grpc::ServerContext& call, Role needed);
  Status CheckAccount(const grpc::ServerContext& call);
  StatusOr<Caller> Check(const grpc::ServerContext& call, Role needed);

 private:
  Endpoints EndpointsOf(const grpc::ServerContext& call);

  Authorizer& authorizer_;
  Address address_;
  absl::Notification listening_;
};

}  // namespace halfstep::coordinator
