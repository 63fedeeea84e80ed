#pragma once

#include "common/status.h"
#include "kernels/tensor.h"

namespace halfstep {

// Collectives among the members of one generation. All ranks must make the same calls in the same
// order, each from the thread that drives its device.
//
// A call starts its work after all that the device was given before, and returns at once. Leave
// the tensor, which must be dense, alone until Join. A collective that fails may leave anything in
// it.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // Returns this member's number in the group, from 0 to size() - 1.
  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Sums `tensor` in place, rounding each partial sum to its type. Every rank gets the same bits.
  virtual void AllReduce(const Tensor& tensor) = 0;
  // Overwrites `tensor` on every rank with that of `root`.
  virtual void Broadcast(const Tensor& tensor, int root) = 0;
  // Sums `tensor` in place on `root`. The other ranks may be left with partial sums.
  virtual void Reduce(const Tensor& tensor, int root) = 0;
  // Sends `out` to `peer` and receives `in` from it; either may be left out. Only this rank and
  // `peer` make the call, and neither ends before the other has begun.
  virtual void Exchange(const Tensor& out, const Tensor& in, int peer) = 0;

  // Puts all that the device is given from now on after the collectives. The host need not wait.
  virtual void Join() = 0;

  // Returns the outcome of the collectives before the last Join, once the caller has waited for the
  // device: kUnavailable if a peer was lost, and kResourceExhausted if the library ran out of GPU
  // memory. After an error the communicator is of no more use.
  virtual Status status() = 0;
};

// A communicator whose calls do nothing: for a group of one, or for a dry run of any rank.
class SoloCommunicator final : public Communicator {
 public:
  SoloCommunicator() = default;
  SoloCommunicator(int rank, int size) : rank_(rank), size_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  void AllReduce(const Tensor& /*tensor*/) override {}
  void Broadcast(const Tensor& /*tensor*/, int /*root*/) override {}
  void Reduce(const Tensor& /*tensor*/, int /*root*/) override {}
  void Exchange(const Tensor& /*out*/, const Tensor& /*in*/, int /*peer*/) override {}
  void Join() override {}
  Status status() override { return OkStatus(); }

 private:
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace halfstep
