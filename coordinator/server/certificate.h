#pragma once

#include <grpcpp/security/server_credentials.h>

#include <memory>
#include <optional>
#include <string>

#include "common/files.h"
#include "coordinator/web/http_server.h"

namespace halfstep::coordinator {

// The paths of a certificate and its key, in PEM; both or neither.
struct TlsFiles {
  std::string certificate;
  std::string key;
};

// The coordinator's certificate and key: the last pair in its files that fitted together. One
// thread may call it.
class Certificate {
 public:
  explicit Certificate(TlsFiles files) : files_(std::move(files)) {}

  // Reads the files again. After an error the old pair stays in use.
  Status Load();
  // Empty without TLS.
  const TlsIdentity& identity() const { return identity_; }
  // Returns credentials that take up each new pair within a second. This object must have loaded,
  // and must outlive their server.
  std::shared_ptr<grpc::ServerCredentials> Credentials() const;

 private:
  const TlsFiles files_;
  TlsIdentity identity_;
  // gRPC watches this copy of the pair, which is in memory. With the files themselves, it would
  // refuse every connection while they do not fit together.
  std::optional<File> copy_;
};

}  // namespace halfstep::coordinator
