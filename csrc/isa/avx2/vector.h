// AVX2 with FMA and F16C: Zen 1 to 3, and Intel since Haswell.
#pragma once

#include <immintrin.h>

#include "contract/isa.h"
#include "tiles/vector.h"

namespace cpu_ops {
namespace {

struct Avx2 : Vector<8> {
  static constexpr Features kNeeds = {
      .cpuid_1_ecx = 1U << 12 | 1U << 28 | 1U << 29,  // FMA, AVX, F16C
      .cpuid_7_ebx = 1U << 5,                         // AVX2
      .xcr0 = 0b110,                                  // The system saves XMM and YMM.
  };

  // 6 rows x 2 vectors = 12 sums, + 2 weights + 1 broadcast, of 16 registers. Two FMA pipes with a latency of
  // 4 need 8 sums in flight, so shorter tiles are wider: 1x64, 2x32, 3x32.
  static constexpr int kTilePanels[] = {4, 2, 2, 1, 1, 1};

  using Vector::load;
  using Vector::store;

  CPU_OPS_INLINE static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  CPU_OPS_INLINE static Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
  CPU_OPS_INLINE static float reduce_max(Floats x) {
    return reduce(x, [](Floats a, Floats b) { return max(a, b); });
  }

  CPU_OPS_INLINE static float reduce_sum(Floats x) {
    return reduce(x, [](Floats a, Floats b) { return a + b; });
  }

  // The load unit does the broadcast, so this costs one ALU operation, as a shift of interleaved pairs would,
  // and leaves the elements in order. The pattern is a memory operand, since the tallest tile has no register
  // for it, and a compiler would rather spill a sum.
  CPU_OPS_INLINE static Floats load(const BFloat16* from) {
    static constexpr Bits kToHighHalves = {0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                                           0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};
    Floats x;
    asm("vpshufb %2, %1, %0"
        : "=x"(x)
        : "x"(_mm256_broadcastsi128_si256(read<__m128i>(from))), "m"(kToHighHalves));
    return x;
  }

  CPU_OPS_INLINE static Floats load(const Float16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }

  CPU_OPS_INLINE static void store(BFloat16* to, Floats x) {
    const auto rounded = bit_cast<__m256i>(round_to_bfloat16(x));
    write(to, _mm_packus_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1)));
  }

  CPU_OPS_INLINE static void store(Float16* to, Floats x) {
    write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }

  // Two squares at once, one in each 128-bit half. The loads fill the halves, so no shuffle crosses them.
  template <class T>
  CPU_OPS_INLINE static void transpose(const T* rows, Index stride, T* panel) {
    constexpr int kSide = 16 / sizeof(T);
    using Line = Lanes<long long, 4>;
    CPU_OPS_UNROLL
    for (int n = 0; n < kPanel; n += 2 * kSide) {
      Line lines[kSide];
      CPU_OPS_UNROLL
      for (int i = 0; i < kSide; ++i) {
        lines[i] = _mm256_set_m128i(read<__m128i>(rows + (n + kSide + i) * stride),
                                    read<__m128i>(rows + (n + i) * stride));
      }
      riffle(
          lines,
          [](Line a, Line b) {
            return kSide == 4 ? _mm256_unpacklo_epi32(a, b) : _mm256_unpacklo_epi16(a, b);
          },
          [](Line a, Line b) {
            return kSide == 4 ? _mm256_unpackhi_epi32(a, b) : _mm256_unpackhi_epi16(a, b);
          });
      CPU_OPS_UNROLL
      for (int k = 0; k < kSide; ++k) write(panel + k * kPanel + n, lines[k]);
    }
  }

 private:
  template <class Combine>
  CPU_OPS_INLINE static float reduce(Floats x, Combine combine) {
    x = combine(x, shuffle<4, 5, 6, 7, 0, 1, 2, 3>(x, x));
    x = combine(x, shuffle<2, 3, 0, 1, 6, 7, 4, 5>(x, x));
    return combine(x, shuffle<1, 0, 3, 2, 5, 4, 7, 6>(x, x))[0];
  }
};

}  // namespace
}  // namespace cpu_ops
