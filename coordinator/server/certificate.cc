#include "coordinator/server/certificate.h"

#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <openssl/ssl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <utility>

#include "common/process/log.h"

namespace halfstep::coordinator {
namespace {

constexpr int64_t kMaxPemBytes = 1 << 20;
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

std::string PathOf(int descriptor) { return fmt::format("/proc/self/fd/{}", descriptor); }

StatusOr<File> CopyToMemory(const TlsIdentity& identity) {
  const int memory = memfd_create("certificate", MFD_CLOEXEC);
  if (memory < 0) return ErrnoError("cannot hold the certificate in memory");
  const absl::Cleanup release = [memory] { close(memory); };
  const std::string path = PathOf(memory);
  HS_ASSIGN_OR_RETURN(File copy, File::Create(path));
  HS_RETURN_IF_ERROR(copy.Write(identity.certificate + "\n" + identity.key));
  // The files may have changed while they were read.
  HS_RETURN_IF_ERROR(CheckPair({path, path}));
  return copy;
}

}  // namespace

Status Certificate::Load() {
  if (files_.key.empty()) return OkStatus();
  HS_RETURN_IF_ERROR(CheckPair(files_));
  TlsIdentity identity;
  HS_ASSIGN_OR_RETURN(identity.certificate, ReadFile(files_.certificate, kMaxPemBytes));
  HS_ASSIGN_OR_RETURN(identity.key, ReadFile(files_.key, kMaxPemBytes));
  if (identity == identity_) return OkStatus();
  HS_ASSIGN_OR_RETURN(File copy, CopyToMemory(identity));
  if (copy_) {
    if (dup3(copy.descriptor(), copy_->descriptor(), O_CLOEXEC) < 0)
      return ErrnoError("cannot replace the certificate in memory");
    Log(Severity::kInfo, "the certificate has changed");
  } else {
    copy_ = std::move(copy);
  }
  identity_ = std::move(identity);
  return OkStatus();
}

std::shared_ptr<grpc::ServerCredentials> Certificate::Credentials() const {
  namespace experimental = grpc::experimental;
  if (files_.key.empty()) return grpc::InsecureServerCredentials();
  HS_CHECK(copy_.has_value());
  const std::string path = PathOf(copy_->descriptor());
  experimental::TlsServerCredentialsOptions options(
      std::make_shared<experimental::FileWatcherCertificateProvider>(path, path, kReloadSeconds));
  options.watch_identity_key_cert_pairs();
  options.set_cert_request_type(GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE);
  return experimental::TlsServerCredentials(options);
}

}  // namespace halfstep::coordinator
