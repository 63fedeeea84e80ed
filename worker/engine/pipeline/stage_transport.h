#pragma once

#include <vector>

#include "worker/collectives/communicator.h"
#include "worker/engine/nn/model.h"

namespace halfstep {

// Carries what crosses between pipeline stages. A boundary is named by the segment after it.
class StageTransport {
 public:
  // The dense arrays that one exchange sends or receives.
  using Payload = std::vector<Array>;

  // Allocates a spare buffer, so check the status of `device`.
  StageTransport(Device& device, const Model& model);

  // Returns new variables on `tape` for the activations that cross `boundary`, and appends their
  // memory to `payload` to receive into. Only the first step of generation carries an encoder's
  // output, since the cache keeps what is made of it.
  Bundle Expect(Tape& tape, const Batch& batch, int64_t boundary, Payload& payload) const;
  // Returns the activations of `bundle` that cross `boundary`, ready to send.
  Payload Pack(const Bundle& bundle, const Batch& batch, int64_t boundary) const;
  // Returns arrays to receive the gradients of `bundle` into: none if all before `boundary` is
  // frozen.
  Payload ExpectGradients(Tape& tape, const Bundle& bundle, int64_t boundary) const;
  // Adds the received `payload` to the gradients of `bundle` on `tape`.
  void AddGradients(Tape& tape, const Bundle& bundle, int64_t boundary,
                    const Payload& payload) const;
  // Returns the gradients of `bundle`, ready to send back over `boundary`. A missing one is zeros.
  Payload PackGradients(Tape& tape, const Bundle& bundle, int64_t boundary) const;

  // Sends `out` to stage `peer` of `pipeline`, receives `in` from it, and joins. A rank that has
  // run out of memory still takes part, so that its peers do not hang.
  void Exchange(Communicator& pipeline, int peer, const Payload& out, const Payload& in) const;

 private:
  using Members = std::vector<Variable Bundle::*>;

  Members Crossing(int64_t boundary, bool with_memory = true) const;
  Members Differentiated(int64_t boundary) const {
    return boundary > first_trained_ ? Crossing(boundary) : Members();
  }
  Array Dense(const Array& array) const;

  Device& device_;
  const Model& model_;
  int64_t first_trained_ = 0;  // Of the segments.
  Array spare_;                // In place of an array that has no memory.
};

}  // namespace halfstep
