// The NVIDIA cards that Halfstep has machine code and peak rates for. CMakeLists.txt reads the
// capabilities from this table, so a new row is all that a new card needs.
#pragma once

#include <array>
#include <string_view>

#include "common/dtype.h"

namespace halfstep::cuda {

// One family of cards, and its arithmetic rates.
struct Architecture {
  int capability;              // 90 for sm_90.
  std::string_view name_part;  // The row is for cards whose name contains this.
  // Operations of one multiprocessor in one cycle: in FP32, and on tensor cores that multiply in
  // FP16 and accumulate in FP32.
  int fp32_per_cycle;
  int tensor_per_cycle;
  // The clock that NVIDIA's tensor core figure assumes, if that is not the card's highest.
  int tensor_megahertz = 0;
};

// By rising capability. Among the rows of one capability, the first that matches a name counts.
inline constexpr std::array kArchitectures = {
    Architecture{75, "GeForce", 128, 512},    Architecture{75, "", 128, 1024},
    Architecture{80, "", 128, 2048},          Architecture{86, "GeForce", 256, 512},
    Architecture{86, "", 256, 1024},          Architecture{89, "GeForce", 256, 512},
    Architecture{89, "", 256, 1024},          Architecture{90, "H100 PCIe", 256, 4096, 1620},
    Architecture{90, "NVL", 256, 4096, 1545}, Architecture{90, "", 256, 4096, 1830},
    Architecture{100, "GB200", 256, 8192},    Architecture{100, "", 256, 8192, 1856},
    Architecture{120, "GeForce", 256, 512},   Architecture{120, "", 256, 1024},
};

inline constexpr int kMinCapability = kArchitectures.front().capability;

// The properties of one GPU that decide its peak rate.
struct Card {
  int capability = 0;
  std::string_view name;
  int multiprocessors = 0;
  double hertz = 0;
};

// Returns the row whose machine code `card` runs: the newest of its major version that is not above
// it. Returns null if there is none. The driver then compiles the kernels for the card from PTX,
// their portable form.
constexpr const Architecture* FindArchitecture(const Card& card) {
  const Architecture* found = nullptr;
  for (const Architecture& row : kArchitectures) {
    const bool runs =
        row.capability / 10 == card.capability / 10 && row.capability <= card.capability;
    if (runs && card.name.find(row.name_part) != std::string_view::npos &&
        (found == nullptr || row.capability > found->capability))
      found = &row;
  }
  return found;
}

// Returns the operations a second of `card` in dense products of `dtype`, or 0 for an unknown card.
constexpr double PeakFlopsOf(const Card& card, DType dtype, bool tf32) {
  const Architecture* row = FindArchitecture(card);
  if (row == nullptr) return 0;
  const double tensor_hertz = row->tensor_megahertz > 0 ? row->tensor_megahertz * 1e6 : card.hertz;
  const double tensor = tensor_hertz * card.multiprocessors * row->tensor_per_cycle;
  if (dtype == DType::kF16 || (dtype == DType::kBF16 && card.capability >= 80)) return tensor;
  return dtype == DType::kF32 && tf32 ? tensor / 2
                                      : card.hertz * card.multiprocessors * row->fp32_per_cycle;
}

}  // namespace halfstep::cuda
