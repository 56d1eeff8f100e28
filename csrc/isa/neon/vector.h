// Advanced SIMD, as every ARMv8.0 CPU has it.
#pragma once

#include <arm_neon.h>

#include "contract/features.h"
#include "kernels/simd/vector.h"

namespace cpu_ops {
namespace {

struct Neon : Vector<Neon, 4> {
  static constexpr Features kNeeds = {.hwcap = kArmAsimd};

  // 6 rows x 4 vectors = 24 sums, + 4 weights + 1 scalar, of 32 registers. Neoverse V and Apple cores have four FMA
  // pipes with a latency of 4, so all tiles but 3x16 keep 16 sums or more in flight.
  static constexpr int kTilePanels[] = {4, 2, 1, 1, 1, 1};
  static constexpr int kDecodingPanels[] = {2, 1, 1, 1};
  static constexpr int kIntegerPanels[] = {2, 2, 1, 1};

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

  CPU_OPS_INLINE static Ints byte_to_top(Bits x, int byte) {
    if (byte == 0 || byte == 3) return Vector::byte_to_top(x, byte);
    const Bits picks = Bits{0x00ffffff, 0x04ffffff, 0x08ffffff, 0x0cffffff} + (byte << 24);
    return bit_cast<Ints>(vqtbl1q_u8(bit_cast<uint8x16_t>(x), bit_cast<uint8x16_t>(picks)));
  }

  CPU_OPS_INLINE static Bits look_up(Bits table, Bits indices) {
    return bit_cast<Bits>(vqtbl1q_u8(bit_cast<uint8x16_t>(table), bit_cast<uint8x16_t>(indices)));
  }

  // ARM multiplies signed by signed.
  static constexpr int kInt8Offset = 0;

  // Two products of 4-bit codes fit int16. Two of 8-bit codes do not, if all four factors are -128.
  template <int kBits>
  CPU_OPS_INLINE static Floats dot_bytes(Floats sum, Bits left, Bits right) {
    const auto x = bit_cast<int8x16_t>(left);
    const auto codes = bit_cast<int8x16_t>(right);
    const int16x8_t low = vmull_s8(vget_low_s8(x), vget_low_s8(codes));
    const int16x8_t high = vmull_high_s8(x, codes);
    if constexpr (kBits == 4) {
      asm volatile("sadalp %0.4s, %1.8h" : "+w"(sum) : "w"(vpaddq_s16(low, high)));
    } else {
      asm volatile("add %0.4s, %0.4s, %1.4s" : "+w"(sum) : "w"(vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high))));
    }
    return sum;
  }
};

}  // namespace
}  // namespace cpu_ops
