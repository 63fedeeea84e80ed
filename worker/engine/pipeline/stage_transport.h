#pragma once

#include <vector>

#include "worker/collectives/communicator.h"
#include "worker/engine/nn/model.h"

namespace halfstep {

// Carries what crosses between pipeline stages. A boundary is named by the segment after it.
class StageTransport {
 public:
  using Cargo = std::vector<Array>;

  // It allocates, so check the device's status.
  StageTransport(Device& device, const Model& model);

  // Variables to receive into, and their memory. Only the first step of generation carries an
  // encoder's output, since the cache keeps what is made of it.
  Bundle Expect(Tape& tape, const Batch& batch, int64_t boundary, Cargo& cargo) const;
  Cargo Pack(const Bundle& bundle, const Batch& batch, int64_t boundary) const;
  // Likewise for a bundle's gradients. There are none if all before the boundary is frozen.
  Cargo ExpectGradients(Tape& tape, const Bundle& bundle, int64_t boundary) const;
  void AddGradients(Tape& tape, const Bundle& bundle, int64_t boundary, const Cargo& cargo) const;
  Cargo PackGradients(Tape& tape, const Bundle& bundle, int64_t boundary) const;

  // It joins. A rank that has run out of memory still takes part, so that its peers do not hang.
  void Exchange(Communicator& lane, int peer, const Cargo& out, const Cargo& in) const;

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
