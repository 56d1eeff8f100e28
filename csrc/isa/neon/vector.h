// Advanced SIMD, as every ARMv8.0 CPU has it.
#pragma once

#include <arm_neon.h>

#include "contract/isa.h"
#include "tiles/vector.h"

namespace cpu_ops {
namespace {

struct Neon : Vector<Neon, 4> {
  static constexpr Features kNeeds = {.hwcap = kArmAsimd};

  // 6 rows x 4 vectors = 24 sums, + 4 weights + 1 scalar, of 32 registers. Neoverse V and Apple cores have four FMA
  // pipes with a latency of 4, so all tiles but 3x16 keep 16 sums or more in flight.
  static constexpr int kTilePanels[] = {4, 2, 1, 1, 1, 1};

  using Vector::load;
  using Vector::store;

  static constexpr bool kFused = true;
  CPU_OPS_INLINE static Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  CPU_OPS_INLINE static Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
  CPU_OPS_INLINE static float reduce_max(Floats x) { return vmaxvq_f32(x); }
  CPU_OPS_INLINE static float reduce_sum(Floats x) { return vaddvq_f32(x); }

  CPU_OPS_INLINE static Floats load(const BFloat16* from) {
    return bit_cast<Floats>(vshll_n_u16(read<Halves>(from), 16));
  }
  CPU_OPS_INLINE static Floats load(const Float16* from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(read<Halves>(from)));
  }
  CPU_OPS_INLINE static Floats from_float16(Bits half) { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(half))); }
  CPU_OPS_INLINE static Bits widen(const void* from) { return vmovl_u16(read<Halves>(from)); }
  CPU_OPS_INLINE static void narrow(void* to, Bits x) { write(to, vmovn_u32(x)); }
  CPU_OPS_INLINE static void store(Float16* to, Floats x) { write(to, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

  // A broadcast would take a vector pipe, and FMLA can read a lane by itself. It is written by hand, and in program
  // order, because GCC moves loads up until it runs out of registers.
  CPU_OPS_INLINE static float load_left(const float* from) { return *from; }

  CPU_OPS_INLINE static Floats accumulate(Floats sum, float left, Floats right) {
    asm volatile("fmla %0.4s, %2.4s, %1.s[0]" : "+w"(sum) : "w"(left), "w"(right));
    return sum;
  }
};

}  // namespace
}  // namespace cpu_ops
