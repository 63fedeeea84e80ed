#include "tests/kernels/amx_model.h"

#include <hwy/targets.h>
#include <ucontext.h>

#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <csignal>
#include <cstring>

#include "common/status.h"
#include "kernels/cpu/method.h"

namespace halfstep::testing {
namespace {

std::atomic<int64_t> tile_products = 0;
struct sigaction earlier_action;

#ifdef __x86_64__

struct Tile {
  int rows = 0;
  int words = 0;  // In a row.
  std::array<std::array<uint32_t, 16>, 16> data{};
};
// A tile with no rows is not configured.
thread_local std::array<Tile, 8> tiles;

Tile& TileAt(int number) {
  HS_CHECK(number < 8 && tiles[number].rows > 0);
  return tiles[number];
}

void Configure(const uint8_t* config) {
  HS_CHECK(config[0] == 1);
  for (int i = 1; i < 16; ++i) HS_CHECK(config[i] == 0);
  for (int i = 0; i < 16; ++i) {
    const int row_bytes = config[16 + 2 * i] | config[17 + 2 * i] << 8;
    const int rows = config[48 + i];
    HS_CHECK(row_bytes <= 64 && row_bytes % 4 == 0 && rows <= 16 &&
             (rows == 0) == (row_bytes == 0));
    HS_CHECK(i < 8 || rows == 0);
    if (i < 8) tiles[i] = {rows, row_bytes / 4};
  }
}

float Flushed(float value) {
  return std::abs(value) < 0x1p-126F ? std::copysign(0.0F, value) : value;
}
float LowOf(uint32_t pair) { return Flushed(std::bit_cast<float>(pair << 16)); }
float HighOf(uint32_t pair) { return Flushed(std::bit_cast<float>(pair & 0xffff0000U)); }

// TDPBF16PS sums the even and the odd products apart, and takes subnormal numbers for zero. It
// fuses each multiplication with its addition, so the products here are doubles, which hold
// them exactly.
void AddProducts(Tile& sums, const Tile& left, const Tile& right) {
  HS_CHECK(&sums != &left && &sums != &right && &left != &right);
  HS_CHECK(sums.rows == left.rows && sums.words == right.words && left.words == right.rows);
  std::array<std::array<float, 32>, 16> columns{};
  for (int k = 0; k < right.rows; ++k) {
    for (int n = 0; n < 16; ++n) {
      columns[k][n] = LowOf(right.data[k][n]);
      columns[k][16 + n] = HighOf(right.data[k][n]);
    }
  }
  for (int m = 0; m < sums.rows; ++m) {
    std::array<float, 16> even{};
    std::array<float, 16> odd{};
    for (int k = 0; k < left.words; ++k) {
      const float low = LowOf(left.data[m][k]);
      const float high = HighOf(left.data[m][k]);
      for (int n = 0; n < 16; ++n) {
        even[n] = Flushed(static_cast<float>(even[n] + double{low} * columns[k][n]));
        odd[n] = Flushed(static_cast<float>(odd[n] + double{high} * columns[k][16 + n]));
      }
    }
    for (int n = 0; n < sums.words; ++n) {
      const float old = Flushed(std::bit_cast<float>(sums.data[m][n]));
      sums.data[m][n] = std::bit_cast<uint32_t>(Flushed(old + Flushed(even[n] + odd[n])));
    }
  }
  ++tile_products;
}

// An instruction with a three-byte VEX prefix, from opcode map 0F38.
struct Instruction {
  enum Prefix : uint8_t { kNone, k66, kF3, kF2 };

  explicit Instruction(const greg_t* registers) {
    const auto* code = std::bit_cast<const uint8_t*>(registers[REG_RIP]);
    HS_CHECK(code[0] == 0xc4 && (code[1] & 0x9f) == 0x82 && (code[2] & 0x84) == 0);
    prefix = static_cast<Prefix>(code[2] & 3);
    third = ~code[2] >> 3 & 15;
    opcode = code[3];
    const int mode = code[4] >> 6;
    first = code[4] >> 3 & 7;
    second = code[4] & 7;
    if (mode == 3) return;

    constexpr std::array kRegisters = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                       REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                       REG_R12, REG_R13, REG_R14, REG_R15};
    has_sib = second == 4;
    const int sib = has_sib ? code[length++] : second | 4 << 3;
    const int index = (sib >> 3 & 7) | (has_sib ? ~code[1] >> 3 & 8 : 0);
    if (index != 4) stride = registers[kRegisters[index]] << (sib >> 6);
    // Halfstep's operands have a base, and no displacement that takes four bytes.
    HS_CHECK(mode == 1 || (mode == 0 && (sib & 7) != 5));
    address = std::bit_cast<uint8_t*>(registers[kRegisters[(sib & 7) | (~code[1] >> 2 & 8)]]);
    if (mode == 1) address += static_cast<int8_t>(code[length++]);
  }

  Prefix prefix;
  int opcode;
  int first;   // ModRM.reg
  int second;  // ModRM.rm
  int third;   // VEX.vvvv
  int length = 5;
  bool has_sib = false;
  uint8_t* address = nullptr;
  int64_t stride = 0;
};

void Execute(const Instruction& instruction) {
  const auto is = [&](int opcode, Instruction::Prefix prefix) {
    return instruction.opcode == opcode && instruction.prefix == prefix;
  };
  if (is(0x49, Instruction::kNone)) {
    // LDTILECFG, or TILERELEASE.
    if (instruction.address != nullptr) return Configure(instruction.address + instruction.stride);
    tiles = {};
  } else if (is(0x49, Instruction::kF2)) {
    TileAt(instruction.first).data = {};
  } else if (is(0x5c, Instruction::kF3)) {
    AddProducts(TileAt(instruction.first), TileAt(instruction.second), TileAt(instruction.third));
  } else {
    const bool stores = is(0x4b, Instruction::kF3);
    HS_CHECK(instruction.has_sib &&
             (stores || is(0x4b, Instruction::kF2) || is(0x4b, Instruction::k66)));
    Tile& tile = TileAt(instruction.first);
    for (int row = 0; row < tile.rows; ++row) {
      uint8_t* memory = instruction.address + row * instruction.stride;
      const size_t bytes = sizeof(uint32_t) * tile.words;
      stores ? std::memcpy(memory, tile.data[row].data(), bytes)
             : std::memcpy(tile.data[row].data(), memory, bytes);
    }
  }
}

void OnIllegalInstruction(int /*signal*/, siginfo_t* /*info*/, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const Instruction instruction(registers);
  Execute(instruction);
  registers[REG_RIP] += instruction.length;
}

// Whether the kernel has turned tiles on, which lets LDTILECFG run even without permission for AMX.
bool TilesAreEnabled() {
  constexpr uint32_t kTileState = 3U << 17;  // In XCR0.
  uint32_t low = 0;
  uint32_t high = 0;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return (low & kTileState) == kTileState;
}

#else

bool TilesAreEnabled() { return false; }

void OnIllegalInstruction(int /*signal*/, siginfo_t* /*info*/, void* /*context*/) { std::abort(); }

#endif

}  // namespace

const char* AsIfAmx::Obstacle() {
  if ((hwy::SupportedTargets() & (HWY_AVX2 | HWY_AVX3)) == 0) return "this processor has no AVX2";
  if (TilesAreEnabled() && !cpu::ThisProcessor().has_amx)
    return "this process may not use the processor's AMX, and not all AMX instructions would trap";
  return nullptr;
}

AsIfAmx::AsIfAmx() : is_real_(cpu::ThisProcessor().has_amx) {
  struct sigaction action{};
  action.sa_sigaction = &OnIllegalInstruction;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, &earlier_action);
  cpu::processor_for_test = {.vendor = "intel", .has_amx = true};
}

AsIfAmx::~AsIfAmx() {
  cpu::processor_for_test.reset();
  sigaction(SIGILL, &earlier_action, nullptr);
}

int64_t AsIfAmx::modelled_products() { return tile_products; }

}  // namespace halfstep::testing
