#include "kernels/kernel_clock.h"

#include <cxxabi.h>

#include <cstdlib>
#include <memory>

namespace halfstep {
namespace {

std::string UnqualifiedName(std::type_index type) {
  const std::unique_ptr<char, decltype(&std::free)> plain(
      abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr), &std::free);
  const std::string name = plain == nullptr ? type.name() : plain.get();
  return name.substr(name.rfind(':') + 1);
}

}  // namespace

void KernelClock::Begin(std::type_index kernel, double operations) {
  backend_.MarkTime(kFirstMark + 2 * calls_.size());
  calls_.emplace_back(kernel, operations);
}

void KernelClock::End() { backend_.MarkTime(kFirstMark + 2 * calls_.size() - 1); }

void KernelClock::Collect() {
  size_t mark = kFirstMark;
  for (const auto& [kernel, operations] : calls_) {
    Total& total = totals_[UnqualifiedName(kernel)];
    ++total.calls;
    total.seconds += backend_.SecondsBetween(mark, mark + 1);
    total.operations += operations;
    mark += 2;
  }
  calls_.clear();
}

}  // namespace halfstep
