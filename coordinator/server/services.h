// The gRPC services. The shell and the gate must outlive them.
#pragma once

#include <grpcpp/impl/codegen/service_type.h>
#include <grpcpp/server_builder.h>

#include <memory>

#include "coordinator/server/authorizer.h"

namespace halfstep::coordinator {

class EventLoop;

std::unique_ptr<grpc::Service> MakeJobService(EventLoop& loop, Authorizer& authorizer);
// It keeps clients out of `state_folder`, should that be on the volume.
std::unique_ptr<grpc::Service> MakeVolumeService(EventLoop& loop, Authorizer& authorizer);

// Serves every worker's stream on one thread. Destroy it after the server has shut down, and shut
// that down after the shell is frozen.
class WorkerService {
 public:
  static std::unique_ptr<WorkerService> Register(EventLoop& loop, Authorizer& authorizer,
                                                 grpc::ServerBuilder& builder);
  virtual ~WorkerService() = default;

  // Once the server has started.
  virtual void Start() = 0;
  // After the server has shut down, and before it is destroyed, since streams call into it.
  virtual void Stop() = 0;
};

}  // namespace halfstep::coordinator
