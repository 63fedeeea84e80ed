// Loads, stores, atomics and asynchronous copies. A generic address is a global one, since the
// instructions that would make any other kind are not modelled.

#include <algorithm>

#include "tests/virtual_gpu/ptx/warp.h"

namespace halfstep::virtual_gpu {
namespace {

enum class Space : uint8_t { kGlobal, kShared, kParameter };

// "Addresses as Operands": an access must be aligned to its whole size, a vector's included.
void RequireAligned(uint64_t address, size_t bytes) {
  if (address % bytes != 0) Violate("a misaligned access of {} bytes", bytes);
}

void Note(const Block& block, Traffic::Kind kind, uint64_t address, size_t bytes) {
  if (block.machine.traffic) block.machine.traffic->Note(kind, address, bytes);
}

void CheckShared(const Block& block, uint32_t address, size_t bytes) {
  Note(block, Traffic::kShared, address, bytes);
  RequireAligned(address, bytes);
  Require(address + bytes <= block.shared.size(), "an access to shared memory is out of bounds");
  Require(!block.in_flight[address / 16],
          "shared memory is touched while a cp.async to it is in flight");
}

template <Space kSpace>
const std::byte* Read(Warp& warp, int lane, uint64_t address, size_t bytes) {
  if (kSpace == Space::kGlobal) return warp.ReadGlobal(lane, address, bytes);
  if (kSpace == Space::kShared) return warp.ReadShared(lane, address, bytes);
  RequireAligned(address, bytes);
  Require(address + bytes <= warp.block.launch.parameters.size(),
          "a read of a parameter is out of bounds");
  return &warp.block.launch.parameters[address];
}

template <Space kSpace, typename T, size_t kCount>
void Load(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  ForEachLane(lanes, [&](int lane) {
    std::array<T, kCount> values{};
    std::memcpy(&values,
                Read<kSpace>(warp, lane, warp.At(instruction, kCount)[lane] + instruction.offset,
                             sizeof(values)),
                sizeof(values));
    for (size_t i = 0; i < kCount; ++i) warp.At(instruction, i)[lane] = ToBits(values[i]);
  });
}

template <Space kSpace, typename T, size_t kCount>
void Store(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  ForEachLane(lanes, [&](int lane) {
    std::array<T, kCount> values{};
    for (size_t i = 0; i < kCount; ++i) values[i] = FromBits<T>(warp.At(instruction, i + 1)[lane]);
    const uint64_t address = warp.At(instruction, 0)[lane] + instruction.offset;
    std::memcpy(kSpace == Space::kGlobal ? warp.WriteGlobal(lane, address, sizeof(values))
                                         : warp.WriteShared(lane, address, sizeof(values)),
                &values, sizeof(values));
  });
}

template <typename T, size_t kCount>
void AddVector(Opcodes& opcodes, const std::string& suffix) {
  opcodes["ld" + suffix] = opcodes["ld.global" + suffix] = {&Load<Space::kGlobal, T, kCount>};
  opcodes["ld.shared" + suffix] = {&Load<Space::kShared, T, kCount>};
  opcodes["ld.param" + suffix] = {&Load<Space::kParameter, T, kCount>};
  opcodes["st" + suffix] = opcodes["st.global" + suffix] = {&Store<Space::kGlobal, T, kCount>};
  opcodes["st.shared" + suffix] = {&Store<Space::kShared, T, kCount>};
}

template <typename T>
void AddType(Opcodes& opcodes, std::initializer_list<std::string> names) {
  for (const std::string& name : names) {
    AddVector<T, 1>(opcodes, name);
    AddVector<T, 2>(opcodes, ".v2" + name);
    if constexpr (sizeof(T) < 8) AddVector<T, 4>(opcodes, ".v4" + name);
  }
}

// "red": only on integers, since floating-point atomics would make results depend on the order.
template <typename T, T (*kCombine)(T, T)>
void Reduce(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  ForEachLane(lanes, [&](int lane) {
    std::byte* cell =
        warp.UpdateGlobal(lane, warp.At(instruction, 0)[lane] + instruction.offset, sizeof(T));
    T value{};
    std::memcpy(&value, cell, sizeof(T));
    value = kCombine(value, FromBits<T>(warp.At(instruction, 1)[lane]));
    std::memcpy(cell, &value, sizeof(T));
  });
}

uint32_t Larger(uint32_t a, uint32_t b) { return std::max(a, b); }
template <typename T>
T Plus(T a, T b) {
  return a + b;
}

void LoadRelaxed(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  ForEachLane(lanes, [&](int lane) {
    uint32_t value = 0;
    std::memcpy(
        &value,
        warp.UpdateGlobal(lane, warp.At(instruction, 1)[lane] + instruction.offset, sizeof(value)),
        sizeof(value));
    warp.At(instruction, 0)[lane] = value;
  });
}

// "cp.async": 16 bytes, of which those beyond the source's size are zeros. They arrive only when
// the thread waits for their group.
void BeginCopy(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  ForEachLane(lanes, [&](int lane) {
    const uint64_t source = warp.At(instruction, 1)[lane];
    const auto size =
        FromBits<uint32_t>(warp.At(instruction, instruction.operands.size() - 1)[lane]);
    Require(warp.At(instruction, 2)[lane] == 16 && (size == 0 || size == 16),
            "this size of cp.async is not modelled");
    RequireAligned(source, 16);
    Warp::AsyncCopy copy{lane, warp.committed_groups[lane],
                         FromBits<uint32_t>(warp.At(instruction, 0)[lane])};
    if (size > 0) std::memcpy(copy.bytes.data(), warp.ReadGlobal(lane, source, size), size);
    warp.WriteShared(lane, copy.address, 16);
    warp.block.in_flight[copy.address / 16] = true;
    warp.copies.push_back(copy);
  });
}

void CommitCopies(Warp& warp, const Instruction& /*instruction*/, LaneMask lanes) {
  ForEachLane(lanes, [&](int lane) { ++warp.committed_groups[lane]; });
}

void AwaitCopies(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  const auto may_remain = FromBits<int>(warp.At(instruction, 0)[0]);
  std::erase_if(warp.copies, [&](const Warp::AsyncCopy& copy) {
    if ((lanes >> copy.lane & 1) == 0 ||
        copy.group >= warp.committed_groups[copy.lane] - may_remain)
      return false;
    warp.block.in_flight[copy.address / 16] = false;
    std::ranges::copy(copy.bytes, warp.WriteShared(copy.lane, copy.address, 16));
    return true;
  });
}

}  // namespace

const std::byte* Warp::ReadGlobal(int lane, uint64_t address, size_t bytes) {
  RequireAligned(address, bytes);
  Note(block, Traffic::kRead, address, bytes);
  block.machine.counters.bytes_read += static_cast<int64_t>(bytes);
  return block.machine.memory.Read(address, bytes, block.operation, ActorOf(lane));
}

std::byte* Warp::WriteGlobal(int lane, uint64_t address, size_t bytes) {
  RequireAligned(address, bytes);
  Note(block, Traffic::kWrite, address, bytes);
  block.machine.counters.bytes_written += static_cast<int64_t>(bytes);
  return block.machine.memory.Write(address, bytes, block.operation, ActorOf(lane));
}

std::byte* Warp::UpdateGlobal(int lane, uint64_t address, size_t bytes) {
  RequireAligned(address, bytes);
  return block.machine.memory.Update(address, bytes, block.operation, ActorOf(lane));
}

const std::byte* Warp::ReadShared(int lane, uint32_t address, size_t bytes) {
  CheckShared(block, address, bytes);
  block.shared_shadow.Read(address, bytes, ActorOf(lane), block.operation.clock);
  return &block.shared[address];
}

std::byte* Warp::WriteShared(int lane, uint32_t address, size_t bytes) {
  CheckShared(block, address, bytes);
  block.shared_shadow.Write(address, bytes, ActorOf(lane), block.operation.clock);
  return &block.shared[address];
}

void AddMemoryAccess(Opcodes& opcodes) {
  AddType<uint8_t>(opcodes, {".u8", ".b8"});
  AddType<uint16_t>(opcodes, {".u16", ".b16"});
  AddType<uint32_t>(opcodes, {".u32", ".b32", ".f32"});
  AddType<int32_t>(opcodes, {".s32"});
  AddType<uint64_t>(opcodes, {".u64", ".b64"});
  opcodes["ld.relaxed.cta.global.u32"] = {&LoadRelaxed};
  opcodes["red.global.max.u32"] = {&Reduce<uint32_t, Larger>};
  opcodes["red.global.add.u32"] = {&Reduce<uint32_t, Plus>};
  opcodes["red.global.add.u64"] = {&Reduce<uint64_t, Plus>};
  opcodes["cp.async.cg.shared.global"] = {&BeginCopy, Flow::kOn, 80};
  opcodes["cp.async.commit_group"] = {&CommitCopies, Flow::kOn, 80};
  opcodes["cp.async.wait_group"] = {&AwaitCopies, Flow::kOn, 80};
}

}  // namespace halfstep::virtual_gpu
