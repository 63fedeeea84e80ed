#pragma once

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "common/process/address.h"
#include "coordinator/server/certificate.h"

namespace halfstep::coordinator {

// Starts the server with its limits, and sets the port of `address` to the one that was bound.
StatusOr<std::unique_ptr<grpc::Server>> Listen(grpc::ServerBuilder& builder,
                                               const Certificate& certificate, Address& address);

}  // namespace halfstep::coordinator
