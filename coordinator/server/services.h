// The gRPC services. The EventLoop and the Authorizer must outlive them.
#pragma once

#include <grpcpp/impl/codegen/service_type.h>
#include <grpcpp/server_builder.h>

#include <memory>

#include "coordinator/server/call_authorizer.h"

namespace halfstep::coordinator {

class EventLoop;

// Returns the implementation of halfstep.v1.JobService.
std::unique_ptr<grpc::Service> MakeJobService(EventLoop& loop, CallAuthorizer& authorizer);
// Returns the implementation of halfstep.v1.VolumeService, on the volume of `loop`'s sandbox.
std::unique_ptr<grpc::Service> MakeVolumeService(EventLoop& loop, CallAuthorizer& authorizer);

// Serves every worker's stream on one thread. To stop: freeze the EventLoop, shut the server down,
// and then call Stop.
class WorkerService {
 public:
  // Creates the service and adds it to `builder`, before the server starts.
  static std::unique_ptr<WorkerService> Register(EventLoop& loop, CallAuthorizer& authorizer,
                                                 grpc::ServerBuilder& builder);
  virtual ~WorkerService() = default;

  // Starts to accept streams. Call once the server has started.
  virtual void Start() = 0;
  // Stops the service's thread. Call after the server has shut down, and before the server is
  // destroyed, since streams call into it.
  virtual void Stop() = 0;
};

}  // namespace halfstep::coordinator
