// What one block of a model costs in a step, by the virtual GPU's counts.

#include <cinttypes>
#include <cstdlib>

#include "tests/kernels/gpu.h"

namespace halfstep::testing {
namespace {

class CudaBlockCost : public GpuTest {
 protected:
  static constexpr int32_t kLength = 32;
  static constexpr int64_t kHiddenSize = 256;

  struct Cost {
    int64_t launches = 0;
    // What memory-bound kernels move for a token, in FP16 rows of the hidden size.
    double widths = 0;
  };

  // The virtual GPU reads this when it starts.
  CudaBlockCost() { setenv("VIRTUAL_GPU_TRAFFIC", "1", 1); }
  ~CudaBlockCost() override { unsetenv("VIRTUAL_GPU_TRAFFIC"); }

  static Cost OfStep(const nlohmann::json& config, int32_t samples) {
    Rank rank(config, "", OpenGpu());
    worker::v1::TrainTask task = Attempt("fp16", samples, samples);
    task.set_wants_peak(true);
    SoloCommunicator alone;
    worker::v1::Trained trained;
    const virtual_gpu::Counters before = Counters().value_or(virtual_gpu::Counters());
    Must(rank.trainer.Train(task, ListedSequences({std::vector(kLength + 1, 1)}), alone, trained));
    const virtual_gpu::Counters after = Counters().value_or(virtual_gpu::Counters());
    return {after.launches - before.launches,
            static_cast<double>(after.memory_bound_bytes - before.memory_bound_bytes) /
                (2 * kHiddenSize)};
  }

  // Two blocks less one. The bytes are for four samples less two, which leaves out the passes over
  // the parameters.
  static Cost OfBlock(nlohmann::json config, const std::string& depth_key) {
    Cost cost;
    for (const int blocks : {1, 2}) {
      config[depth_key] = blocks;
      const Cost small = OfStep(config, 2);
      cost = {small.launches - cost.launches,
              (OfStep(config, 4).widths - small.widths) / (2 * kLength) - cost.widths};
    }
    std::printf("%" PRId64 " launches, %.1f widths\n", cost.launches, cost.widths);
    return cost;
  }
};

// Its norms move 12 widths, its activation 20, and the sum for c_attn's bias 3. Partial sums are
// the rest.
TEST_F(CudaBlockCost, Gpt2ReadsNoGradientJustForItsPeak) {
  if (!Counters()) GTEST_SKIP() << "only the virtual GPU counts";
  const Cost cost = OfBlock({{"model_type", "gpt2"},
                             {"n_embd", kHiddenSize},
                             {"n_head", 4},
                             {"n_positions", kLength},
                             {"vocab_size", 8},
                             {"resid_pdrop", 0}},
                            "n_layer");
  if (cost.widths == 0) GTEST_SKIP() << "the virtual GPU had started before this test";
  EXPECT_LE(cost.launches, 29);
  EXPECT_LE(cost.widths, 36.4);
}

// Its norms move 12 widths, and its gated activation 8 of the intermediate size. Rotating queries
// and keys in place, there and back, moves 4 of theirs. A copy of the values would add 1.25.
TEST_F(CudaBlockCost, LlamaCopiesNoKeysOrValues) {
  if (!Counters()) GTEST_SKIP() << "only the virtual GPU counts";
  const Cost cost = OfBlock({{"model_type", "llama"},
                             {"hidden_size", kHiddenSize},
                             {"num_attention_heads", 4},
                             {"num_key_value_heads", 1},
                             {"intermediate_size", 3 * kHiddenSize},
                             {"max_position_embeddings", kLength},
                             {"vocab_size", 8}},
                            "num_hidden_layers");
  if (cost.widths == 0) GTEST_SKIP() << "the virtual GPU had started before this test";
  EXPECT_LE(cost.launches, 27);
  EXPECT_LE(cost.widths, 12 + 8 * 3 + 4 * 1.25 + 0.5);
}

}  // namespace
}  // namespace halfstep::testing
