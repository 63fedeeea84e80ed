// Runs a grid: blocks in turn, and their warps in turn from one barrier to the next. The lanes that
// are furthest behind run first, so those that diverged meet again.

#include "tests/virtual_gpu/ptx/warp.h"

#include <algorithm>

namespace halfstep::virtual_gpu {
namespace {

void RunBlock(const Kernel& kernel, Block& block, uint3 index, Register* registers) {
  const dim3 size = block.launch.block;
  const dim3 grid = block.launch.grid;
  const unsigned threads = size.x * size.y * size.z;
  std::vector<Warp> warps;
  for (unsigned first = 0; first < threads; first += kLanes, registers += kernel.registers) {
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      const unsigned thread = first + lane;
      const std::array special = {thread % size.x,
                                  thread / size.x % size.y,
                                  thread / size.x / size.y,
                                  size.x,
                                  size.y,
                                  size.z,
                                  index.x,
                                  index.y,
                                  index.z,
                                  grid.x,
                                  grid.y,
                                  grid.z};
      for (size_t i = 0; i < special.size(); ++i) registers[i][lane] = special[i];
    }
    for (const auto& [number, value] : kernel.constants) registers[number].fill(value);
    warps.emplace_back(block, first, registers,
                       threads - first >= kLanes ? kAllLanes : (1U << (threads - first)) - 1);
  }
  for (bool running = true; running; ++block.actor.phase) {
    const Instruction* barrier = nullptr;
    for (Warp& warp : warps) {
      const Instruction* reached = warp.Run(kernel.code);
      Require(reached == nullptr || barrier == nullptr || reached == barrier,
              "the warps of a block wait at different barriers");
      barrier = reached == nullptr ? barrier : reached;
    }
    running = barrier != nullptr;
  }
}

}  // namespace

LaneMask Warp::Guarded(const Instruction& instruction, LaneMask lanes) const {
  if (instruction.guard < 0) return lanes;
  LaneMask set = 0;
  for (int lane = 0; lane < kLanes; ++lane)
    set |= static_cast<LaneMask>(registers_[instruction.guard][lane] & 1) << lane;
  return lanes & (instruction.guard_negated ? ~set : set);
}

void Warp::Park(LaneMask lanes, size_t at) {
  ForEachLane(lanes, [&](int lane) { positions_[lane] = at; });
}

void Warp::RunTogether(std::span<const Instruction> code, LaneMask lanes, size_t at, size_t limit) {
  while (at < limit && lanes != 0) {
    const Instruction& instruction = code[at];
    current_instruction = instruction.text.c_str();
    ++block.machine.counters.instructions;
    const LaneMask active = Guarded(instruction, lanes);
    const Flow flow = active == 0 ? Flow::kOn : instruction.opcode.flow;
    if (flow == Flow::kBranch && active == lanes) {
      at = instruction.offset;
      continue;
    }
    if (flow == Flow::kBranch) {
      Park(active, instruction.offset);
      return Park(lanes & ~active, at + 1);
    }
    if (flow == Flow::kReturn) {
      live &= ~active;
      lanes &= ~active;
    } else if (flow == Flow::kBlockWide || (flow == Flow::kWarpWide && active != live)) {
      Park(active, at);
      waiting_ |= active;
      lanes &= ~active;
    } else if (active != 0) {
      instruction.opcode.execute(*this, instruction, active);
      if (block.machine.traffic) block.machine.traffic->EndInstruction(block.machine.counters);
    }
    ++at;
  }
  Park(lanes, at);
}

const Instruction* Warp::Run(std::span<const Instruction> code) {
  while (live != 0) {
    const LaneMask ready = live & ~waiting_;
    size_t first = code.size();
    size_t second = code.size();
    LaneMask lanes = 0;
    ForEachLane(ready == 0 ? live : ready,
                [&](int lane) { first = std::min(first, positions_[lane]); });
    ForEachLane(ready == 0 ? live : ready, [&](int lane) {
      if (positions_[lane] == first) lanes |= 1U << lane;
      if (positions_[lane] != first) second = std::min(second, positions_[lane]);
    });
    Require(first < code.size(), "a thread ran past the end of its kernel");
    if (ready == 0) {
      Require(lanes == live, "the lanes of a warp wait for each other at different places");
      waiting_ = 0;
      if (code[first].opcode.flow == Flow::kBlockWide) {
        Park(live, first + 1);
        return &code[first];
      }
    }
    RunTogether(code, lanes, first, second);
  }
  return nullptr;
}

void RunKernel(const Kernel& kernel, const Launch& launch, Machine& machine,
               const Operation& operation) {
  static std::vector<Register> registers;  // Under the machine's lock.
  const size_t warps = (launch.block.x * launch.block.y * launch.block.z + kLanes - 1) / kLanes;
  registers.resize(std::max(registers.size(), warps * kernel.registers));
  const size_t shared_bytes = kernel.static_shared_bytes + launch.dynamic_shared_bytes;
  const dim3 grid = launch.grid;
  if (machine.traffic) machine.traffic->BeginKernel();
  const Counters before = machine.counters;
  for (unsigned number = 0; number < grid.x * grid.y * grid.z; ++number) {
    Block block{machine,
                operation,
                launch,
                operation.actor,
                std::vector<std::byte>(shared_bytes),
                Shadow(shared_bytes),
                std::vector<bool>(shared_bytes / 16 + 1)};
    block.actor.block = number;
    RunBlock(kernel, block, {number % grid.x, number / grid.x % grid.y, number / grid.x / grid.y},
             registers.data());
  }
  if (machine.counters.tensor_core_products == before.tensor_core_products)
    machine.counters.memory_bound_bytes += machine.counters.bytes_moved - before.bytes_moved;
}

}  // namespace halfstep::virtual_gpu
