// The CPU kernels on the shapes of one training step, on one thread, beside the core's ceiling.

#include <benchmark/benchmark.h>

#include <atomic>
#include <thread>

#include "kernels/cpu/backend.h"
#include "tests/bench/random_array.h"

namespace halfstep {
namespace {

void CountFlops(benchmark::State& state, int64_t flops) {
  state.counters["FLOP"] = {static_cast<double>(flops),
                            benchmark::Counter::kIsIterationInvariantRate};
}

#ifdef __x86_64__
// Twelve independent chains keep two pipelines with a latency of four cycles full.
#define HS_TWELVE_FMAS(r) \
  ".irp i,0,1,2,3,4,5,6,7,8,9,10,11\nvfmadd231ps %%" r "15, %%" r "15, %%" r "\\i\n.endr\n"

void FmaCeiling(benchmark::State& state) {
  const bool wide = __builtin_cpu_supports("avx512f");
  if (!__builtin_cpu_supports("fma")) return state.SkipWithError("this processor has no FMA");
  while (state.KeepRunning()) {
    if (wide) {
      asm volatile("vzeroall\n.rept 100\n" HS_TWELVE_FMAS("zmm") ".endr\nvzeroupper" ::
                       : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8",
                         "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
    } else {
      asm volatile("vzeroall\n.rept 100\n" HS_TWELVE_FMAS("ymm") ".endr\nvzeroupper" ::
                       : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8",
                         "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
    }
  }
  CountFlops(state, int64_t{100} * 12 * 2 * (wide ? 16 : 8));
}
BENCHMARK(FmaCeiling);
#endif

// The time for a cache line to go to another core and back. It says what threads pay to share data.
void CoreRoundTrip(benchmark::State& state) {
  if (std::thread::hardware_concurrency() < 2) return state.SkipWithError("there is only one core");
  alignas(64) std::atomic<bool> away = false;
  const std::jthread partner([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      if (away) away = false;
    }
  });
  while (state.KeepRunning()) {
    away = true;
    while (away) {
    }
  }
}
BENCHMARK(CoreRoundTrip)->UseRealTime();

// The three products of a linear layer: 0 forward, 1 the input's gradient, 2 the weight's.
void Matmul(benchmark::State& state, DType dtype) {
  Device device(cpu::MakeBackend(1));
  const int64_t tokens = state.range(1);
  const Array x = Random(device, dtype, tokens, state.range(2));
  const Array y = Random(device, dtype, tokens, state.range(3));
  const Array weight = Random(device, dtype, x.columns, y.columns);
  const Array gradient = Random(device, DType::kF32, x.columns, y.columns);
  const std::array<kernels::Matmul, 3> products = {
      {{.a = x, .b = weight, .out = y},
       {.a = y, .b = weight, .transpose_b = true, .out = x},
       {.a = x, .b = y, .transpose_a = true, .out = gradient}}};
  while (state.KeepRunning()) device.Run(products[state.range(0)]);
  CountFlops(state, 2 * tokens * weight.elements());
}
void MatmulShapes(benchmark::internal::Benchmark* benchmark) {
  benchmark->ArgNames({"product", "tokens", "in", "out"})
      ->ArgsProduct({{0, 1, 2}, {384}, {128}, {512}})
      ->ArgsProduct({{0, 1, 2}, {2048}, {384}, {1536}})
      ->ArgsProduct({{0, 1, 2}, {1024}, {3072}, {768}});
}
BENCHMARK_CAPTURE(Matmul, fp16, DType::kF16)->Apply(MatmulShapes);
BENCHMARK_CAPTURE(Matmul, bf16, DType::kBF16)->Apply(MatmulShapes);

// Causal, forward and backward. As in a step's utilisation, only the scores that are not masked
// count, and not their recomputation.
void Attention(benchmark::State& state, DType dtype) {
  constexpr int64_t kHeads = 6;
  Device device(cpu::MakeBackend(1));
  const auto length = static_cast<int32_t>(state.range(0));
  const int64_t width = kHeads * state.range(1);
  const std::vector<int32_t> starts = {0, length, 2 * length};
  const Array offsets = device.UploadRow(DType::kI32, std::span(starts));
  std::vector<Array> by_query(4);
  std::vector<Array> by_key(4);
  for (Array& part : by_query) part = Random(device, dtype, starts.back(), width);
  for (Array& part : by_key) part = Random(device, dtype, starts.back(), width / state.range(2));
  const Array log_sum_exp = device.Allocate(DType::kF32, starts.back(), kHeads);
  const kernels::Sequences sequences{offsets, length};
  const kernels::Attention forward{by_query[0], by_key[0],   by_key[1],  sequences,
                                   sequences,   kHeads,      0.125F,     true,
                                   {},          by_query[1], log_sum_exp};
  const kernels::AttentionBackward backward{forward, by_query[2], by_query[3], by_key[2],
                                            by_key[3]};
  while (state.KeepRunning()) {
    device.Run(forward);
    device.Run(backward);
  }
  CountFlops(state, static_cast<int64_t>(CountOperations(forward) + CountOperations(backward)));
}
void AttentionShapes(benchmark::internal::Benchmark* benchmark) {
  benchmark->ArgNames({"length", "head", "group"})
      ->Args({64, 32, 1})
      ->Args({256, 64, 1})
      ->Args({256, 64, 3})
      ->Args({1024, 64, 3})
      ->Args({4096, 128, 3});
}
BENCHMARK_CAPTURE(Attention, fp16, DType::kF16)->Apply(AttentionShapes);
BENCHMARK_CAPTURE(Attention, bf16, DType::kBF16)->Apply(AttentionShapes);

}  // namespace
}  // namespace halfstep

BENCHMARK_MAIN();
