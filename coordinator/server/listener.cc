#include "coordinator/server/listener.h"

#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <openssl/ssl.h>

#include "common/process/channel.h"

namespace halfstep::coordinator {
namespace {

constexpr int kMaxStreamsPerConnection = 1024;
constexpr int kMaxThreads = 2048;  // Each call but a worker's takes one.
constexpr unsigned kReloadSeconds = 1;

// gRPC would start with files that it cannot use, and leave every client waiting.
Status CheckPair(const TlsFiles& tls) {
  const std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> context(SSL_CTX_new(TLS_server_method()),
                                                             SSL_CTX_free);
  SSL_CTX_set_default_passwd_cb(context.get(), [](char*, int, int, void*) { return 0; });
  if (SSL_CTX_use_certificate_chain_file(context.get(), tls.certificate.c_str()) != 1)
    return Invalid("--tls-cert: {} cannot be read as a certificate in PEM", tls.certificate);
  if (SSL_CTX_use_PrivateKey_file(context.get(), tls.key.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(context.get()) != 1)
    return Invalid(
        "--tls-key must name a file with that certificate's key, in PEM and without a password");
  return OkStatus();
}

StatusOr<std::shared_ptr<grpc::ServerCredentials>> CredentialsFor(const TlsFiles& tls) {
  namespace experimental = grpc::experimental;
  if (tls.certificate.empty() && tls.key.empty()) return grpc::InsecureServerCredentials();
  HS_RETURN_IF_ERROR(CheckPair(tls));
  experimental::TlsServerCredentialsOptions options(
      std::make_shared<experimental::FileWatcherCertificateProvider>(tls.key, tls.certificate,
                                                                     kReloadSeconds));
  options.watch_identity_key_cert_pairs();
  options.set_cert_request_type(GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE);
  return experimental::TlsServerCredentials(options);
}

}  // namespace

StatusOr<TlsIdentity> ReadIdentity(const TlsFiles& tls) {
  constexpr int64_t kMaxPemBytes = 1 << 20;
  TlsIdentity identity;
  if (tls.key.empty()) return identity;
  HS_RETURN_IF_ERROR(CheckPair(tls));
  HS_ASSIGN_OR_RETURN(identity.certificate, ReadFile(tls.certificate, kMaxPemBytes));
  HS_ASSIGN_OR_RETURN(identity.key, ReadFile(tls.key, kMaxPemBytes));
  return identity;
}

StatusOr<std::unique_ptr<grpc::Server>> Listen(grpc::ServerBuilder& builder, const TlsFiles& tls,
                                               Address& address) {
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
  HS_ASSIGN_OR_RETURN(const auto credentials, CredentialsFor(tls));
  int port = 0;
  builder.AddListeningPort(address.ToString(), credentials, &port);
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
