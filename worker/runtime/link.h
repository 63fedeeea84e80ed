#pragma once

#include <functional>
#include <memory>

#include "common/process/address.h"
#include "common/process/credentials.h"
#include "halfstep/v1/worker_service.pb.h"

namespace halfstep {

// A worker's stream to the coordinator.
class Link {
 public:
  Link(Address coordinator, Credentials credentials);
  ~Link();

  // Says `hello`, and hands each message to `receive` until the stream ends. Returns why it did,
  // which is OK if the worker has drained. Each call looks up the address and reads the credentials
  // anew.
  Status Serve(const v1::Hello& hello,
               const std::function<void(const v1::ConnectResponse&)>& receive);

  // From any thread. Without a stream the message is dropped.
  void Send(const v1::ConnectRequest& message);
  // Whether the coordinator has welcomed it.
  bool connected() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace halfstep
