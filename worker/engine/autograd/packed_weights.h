#pragma once

#include <map>
#include <tuple>

#include "kernels/device.h"

namespace halfstep {

// Copies of frozen matrices in the layout that the back end multiplies from, so that each is packed
// once and not at every product. They change no bit, so they get only memory that is to spare.
class PackedWeights {
 public:
  explicit PackedWeights(Device& device) : device_(device) {}

  // Returns the memory that the copies take.
  int64_t bytes() const { return bytes_; }
  // Drops all copies, and lets later ones take up to `limit_bytes`, which is 0 at first.
  void Reset(int64_t limit_bytes);
  // Drops all copies. Call it before a matrix changes or moves.
  void Clear() { Reset(limit_bytes_); }

  // Returns kernels::Matmul::packed_b for `matrix`, which it packs at the first call. Returns null
  // if there is no room, or the back end would gain nothing.
  const std::byte* Find(const Tensor& matrix, bool transposed);
  // Waits for the device, and returns 0 unless a bit of a copy has changed since it was made.
  StatusOr<uint64_t> Drift();

 private:
  Device& device_;
  int64_t limit_bytes_ = 0;
  int64_t bytes_ = 0;
  // By the matrix's address and rows, and whether it is transposed.
  std::map<std::tuple<const std::byte*, int64_t, bool>, Array> copies_;
  Array digests_;  // Of all copies: as they were made, and as they are.
};

}  // namespace halfstep
