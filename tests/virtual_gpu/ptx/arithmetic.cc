// Instructions in which each lane works alone, on registers. The approximate ones are computed
// exactly, so hardware differs from this by their documented last bits.

#include <cmath>
#include <limits>

#include "common/float16.h"
#include "tests/virtual_gpu/ptx/warp.h"

namespace halfstep::virtual_gpu {
namespace {

// An opcode from a function of its source operands, whose types say how to read them.
template <typename Function, typename Result, typename... Sources>
Opcode Lanewise(Result (Function::* /*signature*/)(Sources...) const) {
  return {[](Warp& warp, const Instruction& instruction, LaneMask lanes) {
    Require(instruction.operands.size() == 1 + sizeof...(Sources),
            "this form of the instruction is not modelled");
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      Register& out = warp.At(instruction, 0);
      const std::array<const Register*, sizeof...(Sources)> in = {
          &warp.At(instruction, kIndex + 1)...};
      ForEachLane(lanes, [&](int lane) {
        out[lane] = ToBits(Function()(FromBits<Sources>((*in[kIndex])[lane])...));
      });
    }(std::index_sequence_for<Sources...>());
  }};
}

class Table {
 public:
  explicit Table(Opcodes& opcodes, std::string suffix = "")
      : opcodes_(opcodes), suffix_(std::move(suffix)) {}

  template <typename Function>
  void operator()(const std::string& name, Function /*function*/) const {
    opcodes_[name + suffix_] = Lanewise(&Function::operator());
  }

 private:
  Opcodes& opcodes_;
  std::string suffix_;
};

template <typename T>
void AddMoves(const Table& add) {
  add("mov", [](T a) { return a; });
  add("selp", [](T a, T b, bool c) { return c ? a : b; });
  add("setp.eq", [](T a, T b) { return a == b; });
  add("setp.ne", [](T a, T b) { return a < b || a > b; });
}

template <typename T>
void AddOrdered(const Table& add) {
  AddMoves<T>(add);
  add("setp.lt", [](T a, T b) { return a < b; });
  add("setp.le", [](T a, T b) { return a <= b; });
  add("setp.gt", [](T a, T b) { return a > b; });
  add("setp.ge", [](T a, T b) { return a >= b; });
}

// Shifts by more than the width are clamped to it.
template <typename T>
void AddBits(const Table& add) {
  AddMoves<T>(add);
  add("and", [](T a, T b) -> T { return a & b; });
  add("or", [](T a, T b) -> T { return a | b; });
  add("xor", [](T a, T b) -> T { return a ^ b; });
  add("not", [](T a) -> T { return ~a; });
  add("shl", [](T a, uint32_t n) -> T { return n < 8 * sizeof(T) ? uint64_t{a} << n : 0; });
}

// Sums and products wrap, so they are made on the registers' 64 bits.
template <typename T>
void AddIntegers(const Table& add) {
  AddOrdered<T>(add);
  add("add", [](uint64_t a, uint64_t b) { return static_cast<T>(a + b); });
  add("sub", [](uint64_t a, uint64_t b) { return static_cast<T>(a - b); });
  add("neg", [](uint64_t a) { return static_cast<T>(-a); });
  add("mul.lo", [](uint64_t a, uint64_t b) { return static_cast<T>(a * b); });
  add("mad.lo", [](uint64_t a, uint64_t b, uint64_t c) { return static_cast<T>(a * b + c); });
  add("min", [](T a, T b) { return std::min(a, b); });
  add("max", [](T a, T b) { return std::max(a, b); });
  add("shr", [](T a, uint32_t n) -> T {
    return n < 8 * sizeof(T) ? a >> n : a >> (8 * sizeof(T) - 1) >> 1;
  });
  add("div", [](T a, T b) -> T { return Require(b != 0, "an integer is divided by zero"), a / b; });
  add("rem", [](T a, T b) -> T { return Require(b != 0, "an integer is divided by zero"), a % b; });
  add("cvt.rn.f32", [](T a) { return static_cast<float>(a); });
  for (const char* to : {"cvt.u64", "cvt.s64", "cvt.u32", "cvt.s32", "cvt.u16", "cvt.s16"})
    add(to, [](T a) { return a; });
  if constexpr (sizeof(T) < 8) {
    using Wide = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
    add("mul.wide", [](T a, T b) { return Wide{a} * b; });
    add("mul.hi", [](T a, T b) { return static_cast<T>(Wide{a} * b >> 8 * sizeof(T)); });
  }
}

float Flushed(float value) {
  return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.0F, value) : value;
}

void AddFloats(const Table& add) {
  AddOrdered<float>(add);
  add("setp.neu", [](float a, float b) { return a != b; });
  add("setp.equ", [](float a, float b) { return !(a < b || a > b); });
  add("setp.ltu", [](float a, float b) { return !(a >= b); });
  add("setp.leu", [](float a, float b) { return !(a > b); });
  add("setp.gtu", [](float a, float b) { return !(a <= b); });
  add("setp.geu", [](float a, float b) { return !(a < b); });
  add("add", [](float a, float b) { return a + b; });
  add("sub", [](float a, float b) { return a - b; });
  add("mul", [](float a, float b) { return a * b; });
  add("mul.rn", [](float a, float b) { return a * b; });
  add("fma.rn", [](float a, float b, float c) { return std::fma(a, b, c); });
  add("neg", [](float a) { return -a; });
  add("abs", [](float a) { return std::abs(a); });
  add("max", [](float a, float b) { return std::fmax(a, b); });
  add("min", [](float a, float b) { return std::fmin(a, b); });
  add("copysign", [](float a, float b) { return std::copysign(b, a); });
  add("div.rn", [](float a, float b) { return a / b; });
  // "div": with a divisor above 2^126 the approximate form gives 0.
  add("div.approx", [](float a, float b) { return a * Flushed(1 / b); });
  add("rcp.rn", [](float a) { return 1 / a; });
  add("sqrt.rn", [](float a) { return std::sqrt(a); });
  add("rsqrt.approx", [](float a) { return 1 / std::sqrt(a); });
  add("ex2.approx", [](float a) { return std::exp2(a); });
  add("ex2.approx.ftz", [](float a) { return Flushed(std::exp2(a)); });
  add("cvt.rmi.f32", [](float a) { return std::floor(a); });
  add("cvt.rni.s64", [](float a) -> int64_t {
    return Require(std::abs(a) < 0x1p63F, "a conversion that saturates is not modelled"),
           std::llrint(a);
  });
  add("cvt.rzi.u32",
      [](float a) { return a > 0 ? static_cast<uint32_t>(std::min<double>(a, UINT32_MAX)) : 0; });
  add("cvt.rn.f16", [](float a) { return F16FromFloat(a); });
  add("cvt.rn.f16x2",
      [](float a, float b) { return uint32_t{F16FromFloat(a)} << 16 | F16FromFloat(b); });
  add("cvt.rn.bf16x2",
      [](float a, float b) { return uint32_t{BF16FromFloat(a)} << 16 | BF16FromFloat(b); });
}

template <typename Half>
void Unpack(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  ForEachLane(lanes, [&](int lane) {
    const uint64_t whole = warp.At(instruction, 2)[lane];
    warp.At(instruction, 0)[lane] = static_cast<Half>(whole);
    warp.At(instruction, 1)[lane] = static_cast<Half>(whole >> 8 * sizeof(Half));
  });
}

void AddOddments(const Table& add) {
  add("mov.pred", [](bool a) { return a; });
  add("not.pred", [](bool a) { return !a; });
  add("and.pred", [](bool a, bool b) { return a && b; });
  add("or.pred", [](bool a, bool b) { return a || b; });
  add("xor.pred", [](bool a, bool b) { return a != b; });
  add("mov.b32 pack 2", [](uint16_t low, uint16_t high) { return uint32_t{high} << 16 | low; });
  add("mov.b64 pack 2", [](uint32_t low, uint32_t high) { return uint64_t{high} << 32 | low; });
  add("cvt.f32.f16", [](uint16_t a) { return FloatFromF16(a); });
  for (const char* to : {"cvt.s16.s8", "cvt.s32.s8"}) add(to, [](int8_t a) { return a; });
  add("cvta.to.global.u64", [](uint64_t a) { return a; });
  add("shf.l.wrap.b32", [](uint32_t low, uint32_t high, uint32_t count) {
    return static_cast<uint32_t>((uint64_t{high} << 32 | low) << (count & 31) >> 32);
  });
  add("bfi.b32", [](uint32_t field, uint32_t base, uint8_t position, uint8_t length) {
    if (position >= 32) return base;
    const auto mask =
        static_cast<uint32_t>(((uint64_t{1} << std::min<int>(length, 32)) - 1) << position);
    return (base & ~mask) | (field << position & mask);
  });
  add("bfind.shiftamt.u32",
      [](uint32_t a) { return a == 0 ? UINT32_MAX : static_cast<uint32_t>(std::countl_zero(a)); });
  add("brev.b32", [](uint32_t a) {
    uint32_t reversed = 0;
    for (int bit = 0; bit < 32; ++bit) reversed |= (a >> bit & 1) << (31 - bit);
    return reversed;
  });
}

}  // namespace

void AddArithmetic(Opcodes& opcodes) {
  AddBits<uint16_t>(Table(opcodes, ".b16"));
  AddBits<uint32_t>(Table(opcodes, ".b32"));
  AddBits<uint64_t>(Table(opcodes, ".b64"));
  AddIntegers<int16_t>(Table(opcodes, ".s16"));
  AddIntegers<int32_t>(Table(opcodes, ".s32"));
  AddIntegers<int64_t>(Table(opcodes, ".s64"));
  AddIntegers<uint16_t>(Table(opcodes, ".u16"));
  AddIntegers<uint32_t>(Table(opcodes, ".u32"));
  AddIntegers<uint64_t>(Table(opcodes, ".u64"));
  AddFloats(Table(opcodes, ".f32"));
  AddOddments(Table(opcodes));
  opcodes["cvt.rn.bf16x2.f32"].first_capability = opcodes["cvt.rn.f16x2.f32"].first_capability = 80;
  opcodes["mov.b32 unpack 2"] = {&Unpack<uint16_t>};
  opcodes["mov.b64 unpack 2"] = {&Unpack<uint32_t>};
  opcodes["trap"] = {[](Warp& /*warp*/, const Instruction& /*instruction*/, LaneMask /*lanes*/) {
    Violate("a kernel trapped");
  }};
}

}  // namespace halfstep::virtual_gpu
