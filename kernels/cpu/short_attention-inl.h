// Attention for a head with few enough queries and keys that all of its scores fit the cache.
//
// Highway includes this once for each instruction set, so the guard toggles.
#if defined(HALFSTEP_KERNELS_CPU_SHORT_ATTENTION_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFSTEP_KERNELS_CPU_SHORT_ATTENTION_INL_H_
#undef HALFSTEP_KERNELS_CPU_SHORT_ATTENTION_INL_H_
#else
#define HALFSTEP_KERNELS_CPU_SHORT_ATTENTION_INL_H_
#endif

#include "kernels/cpu/head-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {

// Each computes `head` and returns true, or does nothing and returns false. They take a head that
// is short, is multiplied by FMA, and has whole pairs of vectors. The choice depends on no other
// sequence, so neither do the bits.
bool TryShortForward(const Head& head, Scratch& scratch);
bool TryShortBackward(const kernels::AttentionBackward& args, const Head& head,
                      const GroupSums& group, Scratch& scratch);

}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
