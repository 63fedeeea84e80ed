#pragma once

#include <gtest/gtest.h>

#include <optional>

#include "tests/support/status.h"
#include "tests/virtual_gpu/machine/read_counters.h"
#include "tests/worker/rank.h"
#include "worker/engine/back_ends.h"

namespace halfstep::testing {

inline const nlohmann::json kSmallConfig = {{"model_type", "gpt2"}, {"n_layer", 2},
                                            {"n_embd", 32},         {"n_head", 1},
                                            {"vocab_size", 23},     {"n_positions", 8}};
inline const ListedSequences kSmallData({{1, 2, 3, 4, 5}, {6, 7}, {8, 9, 1}, {2, 2, 2, 2}});

// For tests on whichever GPU the process finds, real or virtual. They are skipped if there is none,
// unless HALFSTEP_REQUIRE_GPU is set.
class GpuTest : public ::testing::Test {
 protected:
  void SetUp() override {
    const Status found = CountGpus().status();
    if (found.ok()) return;
    ASSERT_FALSE(std::getenv("HALFSTEP_REQUIRE_GPU") != nullptr ||
                 std::getenv("VIRTUAL_GPU_CAPABILITY") != nullptr)
        << found;
    GTEST_SKIP() << "no GPU: " << Message(found);
  }

  static std::unique_ptr<Device> OpenGpu(int local_rank = 0) {
    return Must(OpenDevice({.name = "cuda", .local_rank = local_rank})).device;
  }

  // None on a real GPU.
  static std::optional<virtual_gpu::Counters> Counters() { return virtual_gpu::ReadCounters(); }
};

}  // namespace halfstep::testing
