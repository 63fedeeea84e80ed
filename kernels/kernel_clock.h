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
  struct Total {
    int64_t calls = 0;
    double seconds = 0;
    double operations = 0;
  };

  // Lower marks are left to others.
  static constexpr size_t kFirstMark = 4096;

  explicit KernelClock(Backend& backend) : backend_(backend) {}

  void Begin(std::type_index kernel, double operations);
  void End();
  // Adds the calls since the last time to totals(). The device must have been waited for.
  void Collect();
  // By the kernels' names.
  const std::map<std::string, Total>& totals() const { return totals_; }

 private:
  Backend& backend_;
  std::vector<std::pair<std::type_index, double>> calls_;
  std::map<std::string, Total> totals_;
};

}  // namespace halfstep
