#include "common/process/channel.h"

#include <absl/strings/str_replace.h>
#include <absl/time/clock.h>
#include <grpc/support/log.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <atomic>
#include <cstdlib>

#include "common/process/log.h"
#include "common/text.h"

namespace halfstep {

namespace {

grpc::ChannelArguments ArgumentsFor(Keepalive keepalive) {
  grpc::ChannelArguments arguments;
  // An http_proxy that is set for downloads would otherwise swallow traffic inside the cluster.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, keepalive.interval_milliseconds);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, keepalive.timeout_milliseconds);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // gRPC's own back-off grows to two minutes, long after a restarted coordinator is back.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  // It is also the patience for one try, which an address that has gone would use up.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 4000);
  // A pod that moves gets a new address.
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  return arguments;
}

}  // namespace

StatusOr<Channel> Channel::Open(const Address& coordinator, const Credentials& credentials,
                                Keepalive keepalive) {
  Channel channel;
  channel.address_ = coordinator.ToString();
  channel.credentials_ = credentials;
  if (!credentials.token_file.empty()) HS_RETURN_IF_ERROR(channel.ReadToken());
  grpc::SslCredentialsOptions tls;
  if (!credentials.ca_file.empty()) {
    const StatusOr<std::string> text = ReadFile(credentials.ca_file, 4 << 20);
    if (!text.ok()) return Invalid("--ca-file: {}", Message(text.status()));
    const size_t start = text->find("-----BEGIN CERTIFICATE-----");
    if (start == std::string::npos)
      return Invalid("--ca-file: {} holds no certificate in PEM", credentials.ca_file);
    tls.pem_root_certs = text->substr(start);
  }
  channel.uses_tls_ =
      !credentials.ca_file.empty() || (!channel.token_.empty() && !coordinator.IsLoopback());
  channel.channel_ = grpc::CreateCustomChannel(
      channel.address_,
      channel.uses_tls_ ? grpc::SslCredentials(tls) : grpc::InsecureChannelCredentials(),
      ArgumentsFor(keepalive));
  return channel;
}

Status Channel::ReadToken() {
  const StatusOr<std::vector<std::string>> tokens = ReadTokens(credentials_.token_file);
  // Without the name, which may be a token that was given in its place.
  if (absl::IsNotFound(tokens.status())) return Invalid("--token-file: there is no such file");
  if (!tokens.ok()) return Invalid("--token-file: {}", Message(tokens.status()));
  if (tokens->empty()) return Invalid("--token-file: {} is empty", credentials_.token_file);
  token_ = tokens->front();
  return OkStatus();
}

void Channel::Sign(grpc::ClientContext& call) {
  if (std::error_code error; std::filesystem::is_regular_file(credentials_.token_file, error))
    ReadToken().IgnoreError();
  if (!token_.empty()) call.AddMetadata("authorization", "Bearer " + token_);
}

Status Channel::Explain(const grpc::Status& status) const {
  Status result = FromGrpc(status);
  if (absl::IsUnauthenticated(result))
    return Error(result.code(), "{}; check --token-file or HALFSTEP_TOKEN_FILE", Message(result));
  if (!absl::IsUnavailable(result)) return result;
  const std::string why = Message(result);
  const char* advice = "check --coordinator or HALFSTEP_COORDINATOR";
  if (why.find("refused") == std::string::npos && why.find("DNS") == std::string::npos) {
    advice = uses_tls_
                 ? "check --coordinator, that it uses TLS, that --ca-file is its CA, and that its "
                   "certificate has this name"
                 : "check --coordinator or HALFSTEP_COORDINATOR, and give --ca-file if it uses TLS";
  }
  return Error(result.code(), "cannot reach a coordinator at {} ({}); {}", address_, why, advice);
}

StatusOr<Address> PeerAddress(const std::string& peer) {
  return Address::Parse(
      absl::StrReplaceAll(peer.substr(peer.find(':') + 1), {{"%5B", "["}, {"%5D", "]"}}));
}

void RouteGrpcLog(bool keep) {
  if (std::getenv("GRPC_VERBOSITY") != nullptr) return;
  if (!keep) return gpr_set_log_function([](gpr_log_func_args* /*line*/) {});
  gpr_set_log_function([](gpr_log_func_args* line) {
    // Anyone who can reach the port can cause one.
    static std::atomic<int64_t> last_second = 0;
    const int64_t now = absl::ToUnixSeconds(absl::Now());
    if (last_second.exchange(now) != now) Log(Severity::kWarning, "gRPC: {}", line->message);
  });
}

grpc::Status ToGrpc(const Status& status) {
  // A message travels in a header, and clients refuse headers over 8 KiB.
  constexpr size_t kMaxMessageBytes = 2000;
  return {static_cast<grpc::StatusCode>(status.code()),
          Abridge(Printable(Message(status)), kMaxMessageBytes)};
}

Status FromGrpc(const grpc::Status& status) {
  return {static_cast<StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace halfstep
