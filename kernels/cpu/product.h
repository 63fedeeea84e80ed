#pragma once

#include <cstdint>

namespace halfstep::cpu {

// A packed left operand.
struct LeftOperand {
  const float* data;
  int64_t row_stride;
  int64_t step_stride = 1;
};

// c = a b, or c += a b, on packed operands and with FP32 sums. Strides count 32-bit words.
struct Product {
  const float* a;
  int64_t a_row_stride;
  int64_t a_step_stride;  // 1 on AMX. Vector units read single words, so `a` may have any layout.
  const float* b;
  int64_t b_stride;
  float* c;
  int64_t c_stride;
  int64_t steps;
  bool accumulate;
};

}  // namespace halfstep::cpu
