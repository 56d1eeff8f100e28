// Advanced SIMD with SDOT: Graviton 2, Ampere Altra and Apple's M1. Its float kernels are its parent's.
#pragma once

#include "isa/neon/vector.h"

namespace cpu_ops {
namespace {

struct NeonDotprod : Neon {
  static constexpr Features kNeeds = {.hwcap = kArmAsimd | kArmDotProduct};

  // The shapes of the float tiles, for the same reasons.
  static constexpr int kIntegerPanels[] = {4, 2, 1, 1, 1, 1};

  // SDOT reads a lane by itself, as FMLA does.
  CPU_OPS_INLINE static float load_word(const void* from) { return read<float>(from); }

  template <int kBits>
  CPU_OPS_INLINE static Floats dot_bytes(Floats sum, float left, Bits right) {
    asm volatile("sdot %0.4s, %2.16b, %1.4b[0]" : "+w"(sum) : "w"(left), "w"(right));
    return sum;
  }
};

}  // namespace
}  // namespace cpu_ops
