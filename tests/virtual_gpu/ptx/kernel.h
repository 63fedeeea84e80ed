// A PTX kernel, parsed and ready to run. Section names in this folder's comments are those of
// NVIDIA's "Parallel Thread Execution ISA".
#pragma once

#include <vector_types.h>

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tests/virtual_gpu/machine/machine.h"

namespace halfstep::virtual_gpu {

inline constexpr int kLanes = 32;
using LaneMask = uint32_t;
// One value for each lane, in the low bits.
using Register = std::array<uint64_t, kLanes>;

// The first registers hold these. Constants have registers too, so every operand is a number.
inline constexpr std::array<std::string_view, 12> kSpecialRegisters = {
    "%tid.x",   "%tid.y",   "%tid.z",   "%ntid.x",   "%ntid.y",   "%ntid.z",
    "%ctaid.x", "%ctaid.y", "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z"};

struct Instruction;
class Warp;

enum class Flow : uint8_t {
  kOn,
  kBranch,
  kReturn,
  kWarpWide,   // Waits until all of the warp's lanes are at it.
  kBlockWide,  // Waits until all of the block's threads are at it.
};

struct Opcode {
  void (*execute)(Warp& warp, const Instruction& instruction, LaneMask lanes) = nullptr;
  Flow flow = Flow::kOn;
  int first_capability = 0;
};

struct Instruction {
  Opcode opcode;
  std::vector<int> operands;  // In the order written, with vectors spread out.
  int64_t offset = 0;         // Of an address; for a branch, its target.
  int guard = -1;
  bool guard_negated = false;
  std::string text;
};

struct Kernel {
  struct Parameter {
    size_t offset;
    size_t size;
  };

  std::vector<Parameter> parameters;
  size_t static_shared_bytes = 0;
  unsigned most_threads = 1024;
  int registers = 0;
  std::vector<std::pair<int, uint64_t>> constants;
  std::vector<Instruction> code;
};

// Refuses any directive, instruction, modifier or register that is not modelled.
Kernel ParseKernel(std::string_view module, const std::string& name, int capability);

struct Launch {
  dim3 grid;
  dim3 block;
  size_t dynamic_shared_bytes = 0;
  std::vector<std::byte> parameters;
};

void RunKernel(const Kernel& kernel, const Launch& launch, Machine& machine,
               const Operation& operation);

}  // namespace halfstep::virtual_gpu
