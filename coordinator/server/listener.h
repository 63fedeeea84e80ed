#pragma once

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "common/files.h"
#include "common/process/address.h"
#include "coordinator/web/http_server.h"

namespace halfstep::coordinator {

// The paths of a certificate and its key, in PEM; both or neither. New connections get what the
// files hold by then.
struct TlsFiles {
  std::string certificate;
  std::string key;
};

// Returns what the files of `tls` hold, if they are a certificate and its key.
StatusOr<TlsIdentity> ReadIdentity(const TlsFiles& tls);

// Starts the server with its limits, and sets the port of `address` to the one that was bound.
StatusOr<std::unique_ptr<grpc::Server>> Listen(grpc::ServerBuilder& builder, const TlsFiles& tls,
                                               Address& address);

}  // namespace halfstep::coordinator
