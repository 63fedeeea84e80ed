// A software model of the AMX instructions that Halfstep uses, for processors that lack them.
#pragma once

#include <cstdint>

namespace halfstep::testing {

// While one exists, the kernels take this processor for a Xeon with AMX. If it is none, each AMX
// instruction traps, and the model decodes it and carries it out. So the machine code under test is
// that which ships. The model follows Intel's Software Developer's Manual, and ends the process
// where the manual has a fault.
class AsIfAmx {
 public:
  AsIfAmx();
  AsIfAmx(const AsIfAmx&) = delete;
  AsIfAmx& operator=(const AsIfAmx&) = delete;
  ~AsIfAmx();

  // Returns why no AsIfAmx can be made on this machine, or nullptr if one can.
  static const char* Obstacle();

  // Whether the processor itself runs the instructions.
  bool is_real() const { return is_real_; }
  // How many products of tiles the model has done.
  static int64_t modelled_products();

 private:
  bool is_real_;
};

}  // namespace halfstep::testing
