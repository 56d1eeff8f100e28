// AVX2 with FMA and F16C: Zen 1 to 3, and Intel since Haswell.
#pragma once

#include <immintrin.h>

#include "contract/features.h"
#include "isa/avx2/x86_vector.h"

namespace cpu_ops {
namespace {

struct Avx2 : X86Vector<Avx2, 8> {
  static constexpr Features kNeeds = {
      .cpuid_1_ecx = 1U << 12 | 1U << 28 | 1U << 29,  // FMA, AVX, F16C
      .cpuid_7_ebx = 1U << 5,                         // AVX2
      .xcr0 = 0b110,                                  // The operating system saves XMM and YMM.
  };

  // 6x16 is 6 rows x 2 vectors = 12 accumulators, + 2 of B + 1 broadcast of A = 15 of the 16 registers. Two FMA pipes
  // with a latency of 4 cycles need 8 independent accumulators, so fewer rows get more columns: 1x64 and 2x32.
  static constexpr int kNrPanels[] = {4, 2, 1, 1, 1, 1};

  // 6x16 is 12 accumulators + 2 of B + 1 of A + 1 product = all 16 registers.
  static constexpr int kQuantizedMr = 6;

  using Vector::load;
  using Vector::store;

  static constexpr bool kHasFma = true;
  CPU_OPS_INLINE static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  CPU_OPS_INLINE static Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }

  CPU_OPS_INLINE static float reduce_max(Floats x) {
    return reduce(x, [](Floats a, Floats b) { return max(a, b); });
  }

  CPU_OPS_INLINE static float reduce_sum(Floats x) {
    return reduce(x, [](Floats a, Floats b) { return a + b; });
  }

  // This loads the 8 values into both subvectors, which the load unit does for free, and moves them into place with one
  // shuffle. Zero-extending and shifting them would take two ALU operations.
  CPU_OPS_INLINE static Floats load(const BFloat16* from) {
    return bit_cast<Floats>(_mm256_shuffle_epi8(load_twice(from), bit_cast<__m256i>(kToHighHalves)));
  }

  CPU_OPS_INLINE static Floats load(const Float16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }

  CPU_OPS_INLINE static Floats load(const Float8E5M2* from) {
    return _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), _mm_loadu_si64(from)));
  }

  // These two are as in Vector, on 16-bit lanes.
  CPU_OPS_INLINE static Floats load(const Float8E4M3* from) {
    const __m128i halves = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(from)), 7);
    return _mm256_cvtph_ps(halves ^ (_mm_add_epi16(halves, _mm_set1_epi16(0x80)) & _mm_set1_epi16(0x4000)));
  }

  CPU_OPS_INLINE static Floats load_finite(const Float8E4M3* from) {
    return _mm256_cvtph_ps(_mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(from)), 7) & _mm_set1_epi16(~0x4000));
  }

  CPU_OPS_INLINE static Ints load_signed_bytes(const void* from) {
    return bit_cast<Ints>(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
  }

  CPU_OPS_INLINE static void store_low_bytes(void* to, Bits x) {
    const __m256i bytes = _mm256_shuffle_epi8(bit_cast<__m256i>(x), _mm256_set1_epi32(0x0c080400));
    _mm_storeu_si64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1)));
  }

  // Bytes 0 and 3 need only a shift or a mask. For the other two, one shuffle replaces a shift and a mask.
  CPU_OPS_INLINE static Ints byte_to_top(Bits x, int byte) {
    if (byte == 0 || byte == 3) return Vector::byte_to_top(x, byte);
    return bit_cast<Ints>(_mm256_shuffle_epi8(bit_cast<__m256i>(x), bit_cast<__m256i>(kFirstToTop + (byte << 24))));
  }

  CPU_OPS_INLINE static Bits look_up(Bits table, Bits indices) {
    return bit_cast<Bits>(_mm256_shuffle_epi8(bit_cast<__m256i>(table), bit_cast<__m256i>(indices)));
  }

  CPU_OPS_INLINE static void store_as_uint16(void* to, Bits x) {
    const auto lanes = bit_cast<__m256i>(x);
    write(to, _mm_packus_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1)));
  }

  CPU_OPS_INLINE static void store(Float16* to, Floats x) { write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

  // This transposes two squares at once, one in each subvector. Each subvector is loaded from its own row, so no
  // shuffle has to cross between them.
  template <int kItemBytes, class Row>
  CPU_OPS_INLINE static void transpose(Row row, std::byte* panel) {
    constexpr int kSide = kSubvectorBytes / kItemBytes;
    CPU_OPS_UNROLL
    for (int n = 0; n < kPanel; n += 2 * kSide) {
      Bits square[kSide];
      CPU_OPS_UNROLL
      for (int i = 0; i < kSide; ++i) square[i] = load_halves(row(n + i), row(n + kSide + i));
      interleave<kItemBytes>(square);
      CPU_OPS_UNROLL
      for (int k = 0; k < kSide; ++k) write(panel + (k * kPanel + n) * kItemBytes, square[k]);
    }
  }

  template <class T>
  CPU_OPS_INLINE static Bits load_subvectors(const T* first, Index stride) {
    return load_halves(first, first + stride);
  }

  template <class T, class Use>
  CPU_OPS_INLINE static void for_each_column(const T* rows, Index stride, Use use) {
    if constexpr (std::is_same_v<T, Float16>) {
      Bits square[4];
      CPU_OPS_UNROLL
      for (int i = 0; i < 4; ++i) square[i] = load_subvectors(rows + i * stride, 4 * stride);
      interleave<2>(square);
      // Each subvector now has 4 rows of two columns. The conversion takes one subvector, with 8 rows of one column.
      CPU_OPS_UNROLL
      for (int i = 0; i < 4; ++i) {
        const __m256i columns = _mm256_permute4x64_epi64(bit_cast<__m256i>(square[i]), _MM_SHUFFLE(3, 1, 2, 0));
        use(2 * i, _mm256_cvtph_ps(_mm256_castsi256_si128(columns)));
        use(2 * i + 1, _mm256_cvtph_ps(_mm256_extracti128_si256(columns, 1)));
      }
    } else {
      Vector::for_each_column(rows, stride, use);
    }
  }

  // A bfloat16 becomes a float32 when 16 zero bits are put below it. So zipping zeros with a row of the panel widens
  // half of that row, in one instruction that includes the load.
  //
  // GCC would load the row into a register, to use it for both halves. With 10 or more accumulators there is none to
  // spare, so assembly forces the memory operand. With 12, the zeros are not kept in a register either, but are made
  // again for each load. That vpxor names the row as an input only so that GCC cannot hoist it out of the loop.
  template <int kAccumulators, class T>
  CPU_OPS_INLINE static Floats load_b(const T* from, int v) {
    if constexpr (!std::is_same_v<T, BFloat16>) {
      return load(from + v * kLanes);
    } else if constexpr (kAccumulators < 10) {
      return bit_cast<Floats>(v == 0 ? zip<2, false>(Bits{}, read<Bits>(from))
                                     : zip<2, true>(Bits{}, read<Bits>(from)));
    } else {
      const auto& row = *reinterpret_cast<const T(*)[kPanel]>(from);
      Floats x = {};
      if constexpr (kAccumulators >= 12) asm("vpxor %0, %0, %0" : "=x"(x) : "m"(row));
      if (v == 0) asm("vpunpcklwd %2, %1, %0" : "=x"(x) : "x"(x), "m"(row));
      if (v != 0) asm("vpunpckhwd %2, %1, %0" : "=x"(x) : "x"(x), "m"(row));
      return x;
    }
  }

  // A zip stays inside subvectors, so load_b() swaps columns 4 to 7 with columns 8 to 11. This swaps them back.
  template <class T>
  CPU_OPS_INLINE static void permute_columns(Floats* panel) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const Floats first = shuffle<0, 1, 2, 3, 8, 9, 10, 11>(panel[0], panel[1]);
      panel[1] = shuffle<4, 5, 6, 7, 12, 13, 14, 15>(panel[0], panel[1]);
      panel[0] = first;
    }
  }

 private:
  // Controls for vpshufb, in which a byte of 0xff gives zero. The first moves byte 0 of each lane to the top of that
  // lane. The second moves 16-bit value i to the high half of lane i.
  static constexpr Bits kFirstToTop = {0x00ffffff, 0x04ffffff, 0x08ffffff, 0x0cffffff,
                                       0x00ffffff, 0x04ffffff, 0x08ffffff, 0x0cffffff};
  static constexpr Bits kToHighHalves = {0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                                         0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};

  CPU_OPS_INLINE static Bits load_halves(const void* low, const void* high) {
    return bit_cast<Bits>(_mm256_set_m128i(read<__m128i>(high), read<__m128i>(low)));
  }

  CPU_OPS_INLINE static __m256i load_twice(const void* from) {
    return _mm256_broadcastsi128_si256(read<__m128i>(from));
  }

  template <class Combine>
  CPU_OPS_INLINE static float reduce(Floats x, Combine combine) {
    x = combine(x, shuffle<4, 5, 6, 7, 0, 1, 2, 3>(x, x));
    x = combine(x, shuffle<2, 3, 0, 1, 6, 7, 4, 5>(x, x));
    return combine(x, shuffle<1, 0, 3, 2, 5, 4, 7, 6>(x, x))[0];
  }
};

}  // namespace
}  // namespace cpu_ops
