#include "kernels/cuda/architectures.h"

#include <gtest/gtest.h>

namespace halfstep::cuda {
namespace {

// The last figure is NVIDIA's, in dense FP16 TFLOP/s with FP32 sums.
TEST(Architectures, GiveThePublishedPeakOfEachCard) {
  for (const auto& [card, teraflops] : std::vector<std::pair<Card, double>>{
           {{75, "Tesla T4", 40, 1590e6}, 65},
           {{80, "NVIDIA A100-SXM4-80GB", 108, 1410e6}, 312},
           {{86, "NVIDIA GeForce RTX 3090", 82, 1695e6}, 71},
           {{89, "NVIDIA L40S", 142, 2520e6}, 362},
           {{90, "NVIDIA H100 80GB HBM3", 132, 1980e6}, 989},
           {{90, "NVIDIA H100 PCIe", 114, 1755e6}, 756},
           {{90, "NVIDIA H100 NVL", 132, 1785e6}, 835},
           {{100, "NVIDIA B200", 148, 1965e6}, 2250},
           {{120, "NVIDIA GeForce RTX 5090", 170, 2407e6}, 209.5}}) {
    EXPECT_NEAR(PeakFlopsOf(card, DType::kF16, false) / 1e12, teraflops, 0.015 * teraflops)
        << card.name;
  }
}

TEST(Architectures, TellTheTypesApart) {
  const Card h100{90, "NVIDIA H100 80GB HBM3", 132, 1980e6};
  EXPECT_NEAR(PeakFlopsOf(h100, DType::kF32, false) / 1e12, 67, 0.5);
  EXPECT_NEAR(PeakFlopsOf(h100, DType::kF32, true) / 1e12, 495, 0.5);
  EXPECT_NEAR(PeakFlopsOf({75, "Tesla T4", 40, 1590e6}, DType::kBF16, false) / 1e12, 8.1, 0.1);
}

TEST(Architectures, ALaterMinorVersionTakesItsPredecessorsRowAndAnUnknownCardNone) {
  EXPECT_EQ(FindArchitecture({103, "NVIDIA B300"})->capability, 100);
  EXPECT_EQ(FindArchitecture({87, "Orin"})->capability, 86);
  EXPECT_EQ(PeakFlopsOf({130, "A later card", 100, 2e9}, DType::kF16, false), 0);
}

}  // namespace
}  // namespace halfstep::cuda
