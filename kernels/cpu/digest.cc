// Scalar, since only AVX-512 multiplies vectors of 64-bit integers, and memory sets the pace
// anyway.

#include <algorithm>
#include <atomic>
#include <cstring>

#include "common/arithmetic.h"
#include "kernels/cpu/entry_points.h"

namespace halfstep::cpu {

void Run(const kernels::Digest& args, ThreadPool& pool) {
  constexpr int64_t kBlockWords = 1 << 15;
  pool.Run(CeilDiv(args.words.columns, kBlockWords), [&](int64_t block, Scratch& /*scratch*/) {
    const int64_t end = std::min(args.words.columns, (block + 1) * kBlockWords);
    uint64_t sum = 0;
    for (int64_t i = block * kBlockWords; i < end; ++i) {
      uint64_t word = 0;
      std::memcpy(&word, args.words.data + i * sizeof(word), sizeof(word));
      sum += args.Term(i, word);
    }
    std::atomic_ref(*args.sum.RowAs<uint64_t>()) += sum;
  });
}

}  // namespace halfstep::cpu
