#include "coordinator/server/call_authorizer.h"

#include "common/process/channel.h"
#include "common/text.h"

namespace halfstep::coordinator {
namespace {

std::string_view AuthorizationOf(const grpc::ServerContext& call) {
  const auto header = call.client_metadata().find("authorization");
  if (header == call.client_metadata().end()) return {};
  return {header->second.data(), header->second.size()};
}

}  // namespace

void CallAuthorizer::OnListening(const Address& address) {
  address_ = address;
  listening_.Notify();
}

Endpoints CallAuthorizer::EndpointsOf(const grpc::ServerContext& call) {
  listening_.WaitForNotification();
  Endpoints ends{PeerAddress(call.peer()).value_or(Address()), address_};
  if (Lowercase(ends.own.host) == "localhost")
    ends.own.host = ends.peer.host == "::1" ? "::1" : "127.0.0.1";
  return ends;
}

StatusOr<Caller> CallAuthorizer::Admit(grpc::ServerContext& call, Role needed) {
  absl::Duration retry_after;
  StatusOr<Caller> caller =
      authorizer_.Admit(EndpointsOf(call), AuthorizationOf(call), needed, retry_after);
  if (retry_after > absl::ZeroDuration())
    call.AddTrailingMetadata(kRetryTrailer, std::to_string(absl::ToInt64Milliseconds(retry_after)));
  return caller;
}

Status CallAuthorizer::CheckAccount(const grpc::ServerContext& call) {
  return authorizer_.CheckAccount(EndpointsOf(call)).status();
}

StatusOr<Caller> CallAuthorizer::Check(const grpc::ServerContext& call, Role needed) {
  return authorizer_.Check(AuthorizationOf(call), needed);
}

}  // namespace halfstep::coordinator
