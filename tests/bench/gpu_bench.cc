// Times each kernel on a GPU, on the shapes of GPT-2 124M at 8 sequences of 1,024 tokens, and
// prints a line of JSON with the least bytes and arithmetic that it needs. With --rehearse they are
// tiny. With --count they are just larger than a cache, and the virtual GPU adds what it counted.
// With --describe it prints the card's peak rates instead.

#include <chrono>

#include "common/process/command_line.h"
#include "common/spec/json.h"
#include "tests/bench/random_array.h"
#include "tests/virtual_gpu/machine/read_counters.h"
#include "worker/engine/back_ends.h"

namespace halfstep {
namespace {

struct Sizes {
  int32_t sequences = 8;
  int32_t length = 1024;
  int64_t heads = 12;
  int64_t vocabulary = 50304;
  int64_t parameters = 3800 * int64_t{32768};
  int repeats = 50;
  int64_t head_size = 64;
};

class Bench {
 public:
  Bench(Device& device, const Sizes& sizes) : device_(device), sizes_(sizes) {}

  Status Run() {
    Products();
    Status status = RunAttention(DType::kF16);
    status.Update(RunAttention(DType::kF32));
    status.Update(RunMemoryBound());
    return status;
  }
  Status RunAttention(DType dtype) {
    Attention(dtype);
    return status_;
  }
  Status RunMemoryBound() {
    RowWise();
    Vocabulary();
    Optimizer();
    return status_;
  }

 private:
  Array Halves(int64_t rows, int64_t columns) {
    return Random(device_, DType::kF16, rows, columns);
  }
  Array Floats(int64_t rows, int64_t columns) {
    return Random(device_, DType::kF32, rows, columns);
  }

  template <typename Kernel>
  void Time(const std::string& name, const Kernel& kernel, int64_t bytes, int64_t flops = 0) {
    status_.Update(device_.Synchronize());
    const std::optional<virtual_gpu::Counters> before = virtual_gpu::ReadCounters();
    device_.Run(kernel);
    status_.Update(device_.Synchronize());
    Json line = {{"kernel", name}, {"bytes", bytes}, {"flops", flops}};
    if (const auto after = virtual_gpu::ReadCounters(); before && after) {
      line["accessed"] =
          after->bytes_read + after->bytes_written - before->bytes_read - before->bytes_written;
      line["moved"] = after->bytes_moved - before->bytes_moved;
      line["coalesced"] = after->bytes_coalesced - before->bytes_coalesced;
      line["instructions"] = after->instructions - before->instructions;
      line["bank_conflicts"] = after->bank_conflicts - before->bank_conflicts;
    }
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < sizes_.repeats; ++i) device_.Run(kernel);
    status_.Update(device_.Synchronize());
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    if (sizes_.repeats > 0) line["seconds"] = time.count() / sizes_.repeats;
    if (status_.ok()) std::puts(Dump(line).c_str());
    std::fflush(stdout);
  }

  void Products() {
    for (const auto& [in, out] : {std::pair(width_, 3 * width_),
                                  {width_, 4 * width_},
                                  {4 * width_, width_},
                                  {width_, sizes_.vocabulary}}) {
      const Array x = Halves(tokens_, in);
      const Array y = Halves(tokens_, out);
      const Array weight = Halves(in, out);
      const auto time = [&](const char* part, const kernels::Matmul& product) {
        Time(fmt::format("Matmul {} to {}, {}", x.columns, y.columns, part), product,
             product.a.bytes() + product.b.bytes() + product.out.bytes(),
             2 * tokens_ * weight.elements());
      };
      const Array gradient = Floats(in, out);
      time("weight gradient",
           {.a = x, .b = y, .transpose_a = true, .addend = gradient, .out = gradient});
      time("input gradient",
           {.a = y, .b = weight, .transpose_b = true, .out = Halves(tokens_, in)});
      time("forward", {.a = x, .b = weight, .bias = Halves(1, out), .out = y});
    }
  }

  void Attention(DType dtype) {
    std::vector<int32_t> starts(sizes_.sequences + 1);
    for (int32_t i = 0; i <= sizes_.sequences; ++i) starts[i] = i * sizes_.length;
    const Array offsets = device_.UploadRow<int32_t>(DType::kI32, starts);
    std::vector<Array> parts(8);
    for (Array& part : parts) part = Random(device_, dtype, tokens_, width_);
    const Array log_sum_exp = Floats(tokens_, sizes_.heads);
    const kernels::Sequences sequences{offsets, sizes_.length};
    const kernels::Attention forward{parts[0],  parts[1],     parts[2],   sequences,
                                     sequences, sizes_.heads, 0.125F,     true,
                                     {},        parts[3],     log_sum_exp};
    const int64_t product_flops =
        tokens_ * sizes_.length * width_;  // Half of the scores are masked.
    const std::string kind = fmt::format("{}, heads of {}", NameOf(dtype), sizes_.head_size);
    Time("Attention, " + kind, forward, 4 * parts[0].bytes(), 2 * product_flops);
    Time("AttentionBackward, " + kind,
         kernels::AttentionBackward{forward, parts[4], parts[5], parts[6], parts[7]},
         8 * parts[0].bytes(), 5 * product_flops);
  }

  void RowWise() {
    const std::array x = {Halves(tokens_, width_), Halves(tokens_, width_), Halves(tokens_, width_),
                          Halves(tokens_, width_)};
    const std::array wide = {Halves(tokens_, 4 * width_), Halves(tokens_, 4 * width_),
                             Halves(tokens_, 4 * width_)};
    const Array weight = Halves(1, width_);
    const Array statistics = Floats(tokens_, 2);
    const Array keys = device_.UploadRow<int64_t>(DType::kI64, std::vector<int64_t>(tokens_));
    const int64_t bytes = x[0].bytes();
    Time("Norm", kernels::Norm{x[0], weight, weight, 1e-5F, true, x[1], statistics}, 2 * bytes);
    Time("NormBackward",
         kernels::NormBackward{x[0], weight, true, statistics, x[1], x[2], x[3], Floats(1, width_),
                               Floats(1, width_)},
         4 * bytes);
    Time("DropoutAdd", kernels::DropoutAdd{x[0], {0.1F, 1, keys}, x[1], x[2]}, 3 * bytes);
    Time("Activation", kernels::Activation{.in = wide[0], .out = wide[1]}, 8 * bytes);
    Time(
        "ActivationBackward",
        kernels::ActivationBackward{.in = wide[0], .out_gradient = wide[1], .in_gradient = wide[2]},
        12 * bytes);
    Time("ColumnSum", kernels::ColumnSum{.in = wide[0], .out = Floats(1, 4 * width_)}, 4 * bytes);
  }

  void Vocabulary() {
    std::vector<int32_t> picks(tokens_);
    for (int64_t i = 0; i < tokens_; ++i)
      picks[i] = static_cast<int32_t>(Mix64(i) % sizes_.vocabulary);
    const Array indices = device_.UploadRow<int32_t>(DType::kI32, picks);
    const Array x = Halves(tokens_, width_);
    const Array logits = Floats(tokens_, sizes_.vocabulary);
    const Array gradient = Halves(tokens_, sizes_.vocabulary);
    Time("Gather",
         kernels::Gather{.table = Halves(sizes_.vocabulary, width_), .indices = indices, .out = x},
         2 * x.bytes());
    Time("ScatterAdd", kernels::ScatterAdd{x, indices, Floats(sizes_.vocabulary, width_)},
         5 * x.bytes());
    Time("CrossEntropy", kernels::CrossEntropy{logits, indices, Floats(tokens_, 2), gradient},
         logits.bytes() + gradient.bytes());
  }

  void Optimizer() {
    const int64_t size = sizes_.parameters;
    std::vector<kernels::Chunk> chunks;
    for (int64_t begin = 0; begin < size; begin += 32768) chunks.push_back({begin, 32768, 0.1F});
    const Array table = device_.Allocate(DType::kI64, std::ssize(chunks), kernels::kChunkColumns);
    device_.Upload(std::as_bytes(std::span(chunks)), table);
    const std::array flat = {Floats(1, size), Floats(1, size), Floats(1, size), Floats(1, size),
                             Halves(1, size)};
    device_.Zero(flat[3]);
    Time("Axpby", kernels::Axpby{.x = flat[1], .out = flat[4]}, 6 * size);
    Time("GradientStatistics",
         kernels::GradientStatistics{flat[0], table, 1, Floats(table.rows, 2)}, 4 * size);
    Time("OptimizerUpdate",
         kernels::OptimizerUpdate{kernels::UpdateRule::kAdamW, table, flat[0], 1, 1e-4F, 0.9, 0.99,
                                  1e-8F, 1, flat[1], flat[2], flat[3], flat[4], 0,
                                  Floats(table.rows, 1)},
         30 * size);
  }

  Device& device_;
  const Sizes sizes_;
  const int64_t tokens_ = int64_t{sizes_.sequences} * sizes_.length;
  const int64_t width_ = sizes_.head_size * sizes_.heads;
  Status status_;
};

Status RunBench(std::string_view mode) {
  HS_ASSIGN_OR_RETURN(const auto gpu, OpenDevice({.name = "cuda"}));
  if (mode == "--describe") {
    Backend& backend = gpu.device->backend();
    HS_ASSIGN_OR_RETURN(const int gpus, CountGpus());
    const Json card = {{"description", backend.traits().description},
                       {"gpus", gpus},
                       {"flops", backend.PeakFlops(DType::kF16)},
                       {"fp32_flops", backend.PeakFlops(DType::kF32)},
                       {"bytes_per_second", backend.PeakBandwidth()}};
    std::puts(Dump(card).c_str());
    return OkStatus();
  }
  if (mode != "--count")
    return Bench(*gpu.device, mode == "--rehearse" ? Sizes{1, 8, 1, 64, 32768, 1} : Sizes{}).Run();
  for (const DType dtype : {DType::kF16, DType::kF32}) {
    for (const int64_t head_size : {32, 64, 96, 128, 256})
      HS_RETURN_IF_ERROR(Bench(*gpu.device, {1, 128, 1, 0, 0, 0, head_size}).RunAttention(dtype));
  }
  return Bench(*gpu.device, {1, 256, 12, 2048, 4 * int64_t{32768}, 0}).RunMemoryBound();
}

}  // namespace
}  // namespace halfstep

int main(int argc, char** argv) {
  return halfstep::Conclude("gpu_bench", halfstep::RunBench(argc > 1 ? argv[1] : ""));
}
