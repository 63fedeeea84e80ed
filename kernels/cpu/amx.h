// Matrix products on Intel's Advanced Matrix Extensions.
#pragma once

#include "kernels/cpu/method.h"
#include "kernels/cpu/product.h"

namespace halfstep::cpu {

// The rows and the columns of the output that are computed at once: two tiles each way.
inline constexpr int64_t kAmxBlock = 32;

// Returns whether the processor has AMX for BF16 and Linux has let this process use it.
bool RequestAmx();

// If `method` is on AMX, sets up the calling thread's tiles for its lifetime. Releasing them lets
// the core sleep deeply, and spares each context switch 8 KiB.
class AmxScope {
 public:
  explicit AmxScope(const Method& method);
  AmxScope(const AmxScope&) = delete;
  AmxScope& operator=(const AmxScope&) = delete;
  ~AmxScope();

 private:
  const bool active_;
};

// Computes `rows` by `columns` elements of `product`, both rounded up to kAmxBlock. Needs an
// AmxScope. The steps are a multiple of 16.
void MultiplyOnAmx(Format format, int64_t rows, int64_t columns, const Product& product);

// Returns the operations that it has done on tiles, with no loads between them. Needs an AmxScope.
int64_t ExerciseAmx(int64_t rounds);

}  // namespace halfstep::cpu
