// Instructions that a whole warp does together. Only a mask of all lanes is modelled.

#include "common/float16.h"
#include "tests/virtual_gpu/ptx/warp.h"

namespace halfstep::virtual_gpu {
namespace {

void RequireFullMask(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  const Register& masks = warp.At(instruction, instruction.operands.size() - 1);
  ForEachLane(lanes, [&](int lane) {
    Require(FromBits<LaneMask>(masks[lane]) == kAllLanes, "a partial mask is not modelled");
  });
}

// "shfl.sync": d|p, a, b, c, mask. `c` holds a segment mask and a clamp.
template <bool kButterfly>
void Shuffle(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  Require(instruction.operands.size() == 6, "this form of shfl is not modelled");
  RequireFullMask(warp, instruction, lanes);
  const Register values = warp.At(instruction, 2);
  ForEachLane(lanes, [&](int lane) {
    const uint64_t b = warp.At(instruction, 3)[lane] & 31;
    const uint64_t c = warp.At(instruction, 4)[lane];
    const uint64_t segment = c >> 8 & 31;
    const uint64_t wanted = kButterfly ? lane ^ b : (lane & segment) | (b & ~segment);
    const bool in_range = wanted <= ((lane & segment) | (c & 31 & ~segment));
    const uint64_t source = in_range ? wanted : lane;
    Require((lanes >> source & 1) != 0, "a shuffle reads a lane that has exited");
    warp.At(instruction, 0)[lane] = values[source];
    warp.At(instruction, 1)[lane] = in_range ? 1 : 0;
  });
}

void Ballot(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  RequireFullMask(warp, instruction, lanes);
  LaneMask votes = 0;
  ForEachLane(lanes, [&](int lane) {
    votes |= static_cast<LaneMask>(warp.At(instruction, 1)[lane] & 1) << lane;
  });
  ForEachLane(lanes, [&](int lane) { warp.At(instruction, 0)[lane] = votes; });
}

void SyncWarp(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  RequireFullMask(warp, instruction, lanes);
  ++warp.phase;
}

// "ldmatrix": lane 8m + r gives the address of row r of matrix m. Lane l gets, of each matrix,
// elements 2 (l % 4) and the next of row l / 4, or of that column if transposed.
template <bool kTransposed>
void LoadMatrices(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  Require(lanes == kAllLanes, "ldmatrix needs a whole warp");
  std::array<std::array<uint16_t, 8>, kLanes> rows{};
  for (int lane = 0; lane < kLanes; ++lane) {
    std::memcpy(&rows[lane],
                warp.ReadShared(lane, warp.At(instruction, 4)[lane] + instruction.offset, 16), 16);
  }
  for (int matrix = 0; matrix < 4; ++matrix) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto element = [&](int along) -> uint64_t {
        return kTransposed ? rows[8 * matrix + along][lane / 4]
                           : rows[8 * matrix + lane / 4][along];
      };
      warp.At(instruction, matrix)[lane] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
    }
  }
}

// "Matrix Fragments for mma.m16n8k16 with floating point type", and for m16n8k8, which has the
// first half of A and B. The operands are D in 4 registers, A in kDepth / 4, B in kDepth / 8 and C
// in 4. With group = lane / 4 and pair = 2 (lane % 4), element i is:
//   of A, at row group + 8 (i / 2 % 2) and column pair + i % 2 + 8 (i / 4);
//   of B, at row pair + i % 2 + 8 (i / 2) and column group;
//   of C and D, at row group + 8 (i / 2) and column pair + i % 2.
template <float (*kDecode)(uint16_t), int kDepth>
void MultiplyAdd(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  Require(lanes == kAllLanes, "mma needs a whole warp");
  ++warp.block.machine.counters.tensor_core_products;
  constexpr int kFirstOfB = 4 + kDepth / 4;
  constexpr int kFirstOfC = kFirstOfB + kDepth / 8;
  std::array<std::array<float, kDepth>, 16> a{};
  std::array<std::array<float, 8>, kDepth> b{};
  std::array<std::array<float, 8>, 16> c{};
  for (int lane = 0; lane < kLanes; ++lane) {
    const int group = lane / 4;
    const int pair = lane % 4 * 2;
    const auto element = [&](int first, int i) {
      return kDecode(warp.At(instruction, first + i / 2)[lane] >> (i % 2 * 16));
    };
    for (int i = 0; i < kDepth / 2; ++i)
      a[group + 8 * (i / 2 % 2)][pair + i % 2 + 8 * (i / 4)] = element(4, i);
    for (int i = 0; i < kDepth / 4; ++i)
      b[pair + i % 2 + 8 * (i / 2)][group] = element(kFirstOfB, i);
    for (int i = 0; i < 4; ++i)
      c[group + 8 * (i / 2)][pair + i % 2] =
          FromBits<float>(warp.At(instruction, kFirstOfC + i)[lane]);
  }
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < kDepth; ++k) {
      for (int column = 0; column < 8; ++column) c[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i)
      warp.At(instruction, i)[lane] = ToBits(c[lane / 4 + 8 * (i / 2)][lane % 4 * 2 + i % 2]);
  }
}

}  // namespace

void AddWarpWide(Opcodes& opcodes) {
  opcodes["shfl.sync.bfly.b32"] = {&Shuffle<true>, Flow::kWarpWide};
  opcodes["shfl.sync.idx.b32"] = {&Shuffle<false>, Flow::kWarpWide};
  opcodes["vote.sync.ballot.b32"] = {&Ballot, Flow::kWarpWide};
  opcodes["bar.warp.sync"] = {&SyncWarp, Flow::kWarpWide};
  opcodes["ldmatrix.sync.aligned.m8n8.x4.shared.b16"] = {&LoadMatrices<false>, Flow::kWarpWide, 75};
  opcodes["ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16"] = {&LoadMatrices<true>, Flow::kWarpWide,
                                                               75};
  opcodes["mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"] = {&MultiplyAdd<FloatFromF16, 8>,
                                                                 Flow::kWarpWide, 75};
  opcodes["mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"] = {&MultiplyAdd<FloatFromF16, 16>,
                                                                  Flow::kWarpWide, 80};
  opcodes["mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"] = {&MultiplyAdd<FloatFromBF16, 16>,
                                                                    Flow::kWarpWide, 80};
}

}  // namespace halfstep::virtual_gpu
