// Tiles 0 to 3 hold a block's sums, 4 and 5 its rows of A, and 6 and 7 its columns of B. Each is 16
// rows of 64 bytes. The instructions are written out, because GCC 12's intrinsics do not tell the
// compiler that they read and write memory.

#include "kernels/cpu/amx.h"

#include "common/status.h"

#ifdef __x86_64__

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

namespace halfstep::cpu {
namespace {

constexpr int64_t kTileSide = 16;  // In rows, and in 32-bit words.

// The operand of LDTILECFG.
struct alignas(64) TileConfig {
  uint8_t palette = 1;
  uint8_t start_row = 0;
  std::array<uint8_t, 14> reserved{};
  std::array<uint16_t, 16> row_bytes = {64, 64, 64, 64, 64, 64, 64, 64};
  std::array<uint8_t, 16> rows = {16, 16, 16, 16, 16, 16, 16, 16};
};
static_assert(sizeof(TileConfig) == 64);

template <int kTile>
void LoadTile(const float* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

// As LoadTile, for data that should not push A out of the first-level cache.
template <int kTile>
void StreamTile(const float* from, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
void StoreTile(float* to, int64_t stride) {  // NOLINT(readability-non-const-parameter)
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
void BeginSums(const float* from, int64_t stride, bool accumulate) {
  if (accumulate) return LoadTile<kTile>(from, stride);
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

template <int kSums, int kLeft, int kRight>
void AddTileProduct() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
}

// kPlanes is how many runs of 16 words A has for 16 steps.
template <int kPlanes>
void MultiplyBlock(Product block) {
  float* const lower_c = block.c + kTileSide * block.c_stride;
  BeginSums<0>(block.c, block.c_stride, block.accumulate);
  BeginSums<1>(block.c + kTileSide, block.c_stride, block.accumulate);
  BeginSums<2>(lower_c, block.c_stride, block.accumulate);
  BeginSums<3>(lower_c + kTileSide, block.c_stride, block.accumulate);
  for (int64_t step = 0; step < block.steps; step += kTileSide) {
    const float* b = block.b + step * block.b_stride;
    for (int plane = 0; plane < kPlanes; ++plane, block.a += kTileSide) {
      // Tiles are not renamed, so each load comes as late as it can, behind a product.
      LoadTile<4>(block.a, block.a_row_stride);
      if (plane == 0) StreamTile<6>(b, block.b_stride);
      AddTileProduct<0, 4, 6>();
      if (plane == 0) StreamTile<7>(b + kTileSide, block.b_stride);
      AddTileProduct<1, 4, 7>();
      LoadTile<5>(block.a + kTileSide * block.a_row_stride, block.a_row_stride);
      AddTileProduct<2, 5, 6>();
      AddTileProduct<3, 5, 7>();
    }
  }
  StoreTile<0>(block.c, block.c_stride);
  StoreTile<1>(block.c + kTileSide, block.c_stride);
  StoreTile<2>(lower_c, block.c_stride);
  StoreTile<3>(lower_c + kTileSide, block.c_stride);
}

}  // namespace

bool RequestAmx() {
  constexpr unsigned kBF16AndTiles = 1U << 22 | 1U << 24;  // In EDX of leaf 7.
  constexpr int kRequestPermission = 0x1023;               // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;                            // XFEATURE_XTILEDATA
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
         (edx & kBF16AndTiles) == kBF16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

AmxScope::AmxScope(const Method& method) : active_(method.on_amx()) {
  static constexpr TileConfig kConfig;
  if (active_) asm volatile("ldtilecfg (%0)" ::"r"(&kConfig) : "memory");
}

AmxScope::~AmxScope() {
  if (active_) asm volatile("tilerelease");
}

void MultiplyOnAmx(Format format, int64_t rows, int64_t columns, const Product& product) {
  HS_CHECK(product.a_step_stride == 1 && product.steps % kTileSide == 0);
  for (int64_t r = 0; r < rows; r += kAmxBlock) {
    for (int64_t c = 0; c < columns; c += kAmxBlock) {
      Product block = product;
      block.a += r * product.a_row_stride;
      block.b += c;
      block.c += r * product.c_stride + c;
      format == Format::kSplit ? MultiplyBlock<2>(block) : MultiplyBlock<1>(block);
    }
  }
}

int64_t ExerciseAmx(int64_t rounds) {
  for (int64_t round = 0; round < rounds; ++round) {
    AddTileProduct<0, 4, 6>();
    AddTileProduct<1, 4, 7>();
    AddTileProduct<2, 5, 6>();
    AddTileProduct<3, 5, 7>();
  }
  return rounds * 2 * kAmxBlock * kAmxBlock * (2 * kTileSide);
}

}  // namespace halfstep::cpu

#else

namespace halfstep::cpu {

bool RequestAmx() { return false; }
AmxScope::AmxScope(const Method& method) : active_(method.on_amx()) { HS_CHECK(!active_); }
AmxScope::~AmxScope() = default;
void MultiplyOnAmx(Format /*format*/, int64_t /*rows*/, int64_t /*columns*/,
                   const Product& /*product*/) {}
int64_t ExerciseAmx(int64_t /*rounds*/) { return 0; }

}  // namespace halfstep::cpu

#endif
