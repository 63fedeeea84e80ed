#pragma once

#include <functional>
#include <memory>

#include "common/process/address.h"
#include "common/process/credentials.h"
#include "halfstep/worker/v1/messages.pb.h"

namespace halfstep {

// A worker's stream to the coordinator.
class CoordinatorClient {
 public:
  CoordinatorClient(Address coordinator, Credentials credentials);
  ~CoordinatorClient();

  // Says `hello`, and hands each message to `receive` until the stream ends. Returns why it did,
  // which is OK if the worker has drained. Each call looks up the address and reads the credentials
  // anew.
  Status Serve(const worker::v1::Hello& hello,
               const std::function<void(const worker::v1::ConnectResponse&)>& receive);

  // From any thread. Without a stream the message is dropped.
  void Send(const worker::v1::ConnectRequest& message);
  // Whether the coordinator has welcomed it.
  bool connected() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace halfstep
