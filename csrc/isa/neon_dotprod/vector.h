// NEON with SDOT: Graviton 2, Ampere Altra and Apple's M1. Only its int8 kernels differ from those of Neon.
#pragma once

#include "isa/neon/vector.h"

namespace cpu_ops {
namespace {

struct NeonDotprod : Neon {
  static constexpr Features kNeeds = {.hwcap = kArmAsimd | kArmDotProduct};

  // SDOT adds straight to its accumulator, as FMLA does, so these are the float shapes. 6x16 is 24 accumulators + 4 of
  // B
  // + 1 of A + 1 mask for int4 = 30 registers.
  static constexpr int kInt8NrPanels[] = {4, 2, 1, 1, 1, 1};

  // SDOT can multiply by one lane of a register, so A needs no broadcast. The type is float only so that the four bytes
  // are loaded into a vector register.
  CPU_OPS_INLINE static float load_a_word(const void* from) { return read<float>(from); }

  template <int kBits>
  CPU_OPS_INLINE static Floats dot_bytes(Floats sum, float a, Bits b) {
    asm volatile("sdot %0.4s, %2.16b, %1.4b[0]" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
  }
};

}  // namespace
}  // namespace cpu_ops
