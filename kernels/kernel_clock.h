#pragma once

#include <map>
#include <string>
#include <typeindex>
#include <vector>

#include "kernels/backend.h"

namespace halfstep {

// Times each kernel by the device's own clock, and never waits for it.
class KernelClock {
 public:
  // The sums over all calls of one kind of kernel.
  struct Total {
    int64_t calls = 0;
    double seconds = 0;
    double operations = 0;
  };

  // The first of the back end's time marks that this clock uses. Lower marks are left to others.
  static constexpr size_t kFirstMark = 4096;

  explicit KernelClock(Backend& backend) : backend_(backend) {}

  // Marks the start of a `kernel` that does `operations` floating-point operations.
  void Begin(std::type_index kernel, double operations);
  // Marks the end of the kernel that Begin started.
  void End();
  // Adds the calls since the last time to totals(). The device must have been waited for.
  void Collect();
  // Returns the collected totals, by kernel name.
  const std::map<std::string, Total>& totals() const { return totals_; }

 private:
  Backend& backend_;
  std::vector<std::pair<std::type_index, double>> calls_;
  std::map<std::string, Total> totals_;
};

}  // namespace halfstep
