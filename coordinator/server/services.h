// The gRPC services. The shell and the gate must outlive them.
#pragma once

#include <grpcpp/impl/codegen/service_type.h>
#include <grpcpp/server_builder.h>

#include <memory>

#include "coordinator/server/gate.h"

namespace halfstep::coordinator {

class Shell;

std::unique_ptr<grpc::Service> MakeJobService(Shell& shell, Gate& gate);
// It keeps clients out of `state_folder`, should that be on the volume.
std::unique_ptr<grpc::Service> MakeVolumeService(Shell& shell, Gate& gate);

// Serves every worker's stream on one thread. Destroy it after the server has shut down, and shut
// that down after the shell is frozen.
class WorkerService {
 public:
  static std::unique_ptr<WorkerService> Register(Shell& shell, Gate& gate,
                                                 grpc::ServerBuilder& builder);
  virtual ~WorkerService() = default;

  // Once the server has started.
  virtual void Start() = 0;
  // After the server has shut down, and before it is destroyed, since streams call into it.
  virtual void Stop() = 0;
};

}  // namespace halfstep::coordinator
