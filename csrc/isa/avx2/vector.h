// AVX2 with FMA and F16C: Zen 1 to 3, and Intel since Haswell.
#pragma once

#include <immintrin.h>

#include "contract/features.h"
#include "kernels/simd/vector.h"

namespace cpu_ops {
namespace {

struct Avx2 : Vector<Avx2, 8> {
  static constexpr Features kNeeds = {
      .cpuid_1_ecx = 1U << 12 | 1U << 28 | 1U << 29,  // FMA, AVX, F16C
      .cpuid_7_ebx = 1U << 5,                         // AVX2
      .xcr0 = 0b110,                                  // The system saves XMM and YMM.
  };

  // 6 rows x 2 vectors = 12 sums, + 2 weights + 1 broadcast, of 16 registers. Two FMA pipes with a latency of
  // 4 need 8 sums in flight, so shorter tiles are wider: 1x64 and 2x32.
  static constexpr int kTilePanels[] = {4, 2, 1, 1, 1, 1};

  // Each vector of columns also holds its codes, and a multiply of integers needs a register for its product.
  static constexpr int kDecodingPanels[] = {3, 2, 1, 1};
  static constexpr int kIntegerPanels[] = {4, 2, 1, 1, 1};

  using Vector::load;
  using Vector::store;

  static constexpr bool kFused = true;
  CPU_OPS_INLINE static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  CPU_OPS_INLINE static Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }

  CPU_OPS_INLINE static float reduce_max(Floats x) {
    return reduce(x, [](Floats a, Floats b) { return max(a, b); });
  }

  CPU_OPS_INLINE static float reduce_sum(Floats x) {
    return reduce(x, [](Floats a, Floats b) { return a + b; });
  }

  // The load unit does the broadcast, so this costs one ALU operation, as a shift of interleaved pairs would,
  // and leaves the elements in order.
  CPU_OPS_INLINE static Floats load(const BFloat16* from) {
    return bit_cast<Floats>(_mm256_shuffle_epi8(load_twice(from), bit_cast<__m256i>(kToHighHalves)));
  }

  CPU_OPS_INLINE static Floats load(const Float16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }

  CPU_OPS_INLINE static Floats load(const Float8E5M2* from) {
    return _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), _mm_loadu_si64(from)));
  }

  CPU_OPS_INLINE static Floats load(const Float8E4M3* from) {
    return _mm256_cvtph_ps(_mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(from)), 7) & _mm_set1_epi16(~0x4000));
  }

  CPU_OPS_INLINE static Ints widen_bytes(const void* from) {
    return bit_cast<Ints>(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
  }

  CPU_OPS_INLINE static void narrow_bytes(void* to, Bits x) {
    const __m256i bytes = _mm256_shuffle_epi8(bit_cast<__m256i>(x), _mm256_set1_epi32(0x0c080400));
    _mm_storeu_si64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1)));
  }

  // The outer bytes need only a shift or a mask.
  CPU_OPS_INLINE static Ints byte_to_top(Bits x, int byte) {
    if (byte == 0 || byte == 3) return Vector::byte_to_top(x, byte);
    return bit_cast<Ints>(_mm256_shuffle_epi8(bit_cast<__m256i>(x), bit_cast<__m256i>(kFirstToTop + (byte << 24))));
  }

  CPU_OPS_INLINE static Bits look_up(Bits table, Bits indices) {
    return bit_cast<Bits>(_mm256_shuffle_epi8(bit_cast<__m256i>(table), bit_cast<__m256i>(indices)));
  }

  CPU_OPS_INLINE static void narrow(void* to, Bits x) {
    const auto lanes = bit_cast<__m256i>(x);
    write(to, _mm_packus_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1)));
  }

  CPU_OPS_INLINE static void store(Float16* to, Floats x) { write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

  // Two squares at once, one in each half. The loads fill the halves, so no shuffle crosses them.
  template <int kUnit, class Row>
  CPU_OPS_INLINE static void transpose(Row row, std::byte* panel) {
    constexpr int kSide = kLineBytes / kUnit;
    CPU_OPS_UNROLL
    for (int n = 0; n < kPanel; n += 2 * kSide) {
      Bits lines[kSide];
      CPU_OPS_UNROLL
      for (int i = 0; i < kSide; ++i) lines[i] = load_halves(row(n + i), row(n + kSide + i));
      riffle<kUnit>(lines);
      CPU_OPS_UNROLL
      for (int k = 0; k < kSide; ++k) write(panel + (k * kPanel + n) * kUnit, lines[k]);
    }
  }

  template <class T>
  CPU_OPS_INLINE static Bits load_lines(const T* first, Index stride) {
    return load_halves(first, first + stride);
  }

  template <class T, class Use>
  CPU_OPS_INLINE static void for_each_column(const T* rows, Index stride, Use use) {
    if constexpr (std::is_same_v<T, Float16>) {
      Bits lines[4];
      CPU_OPS_UNROLL
      for (int i = 0; i < 4; ++i) lines[i] = load_lines(rows + i * stride, 4 * stride);
      riffle<2>(lines);
      // Each half now has 4 rows of two columns, and the conversion wants 8 rows of one.
      CPU_OPS_UNROLL
      for (int i = 0; i < 4; ++i) {
        const __m256i columns = _mm256_permute4x64_epi64(bit_cast<__m256i>(lines[i]), _MM_SHUFFLE(3, 1, 2, 0));
        use(2 * i, _mm256_cvtph_ps(_mm256_castsi256_si128(columns)));
        use(2 * i + 1, _mm256_cvtph_ps(_mm256_extracti128_si256(columns, 1)));
      }
    } else {
      Vector::for_each_column(rows, stride, use);
    }
  }

  // Interleaving zeros with bfloat16 is one instruction, load and all. GCC would load the row once for both of its
  // vectors, and tall tiles have no register for that. The tallest has none for the zeros either, and makes them anew.
  template <int kSums, class T>
  CPU_OPS_INLINE static Floats load_right(const T* from, int v) {
    if constexpr (!std::is_same_v<T, BFloat16>) {
      return load(from + v * kLanes);
    } else if constexpr (kSums < 10) {
      return bit_cast<Floats>(v == 0 ? zip<2, false>(Bits{}, read<Bits>(from))
                                     : zip<2, true>(Bits{}, read<Bits>(from)));
    } else {
      const auto& row = *reinterpret_cast<const T(*)[kPanel]>(from);
      Floats x = {};
      if constexpr (kSums >= 12) asm("vpxor %0, %0, %0" : "=x"(x) : "m"(row));
      if (v == 0) asm("vpunpcklwd %2, %1, %0" : "=x"(x) : "x"(x), "m"(row));
      if (v != 0) asm("vpunpckhwd %2, %1, %0" : "=x"(x) : "x"(x), "m"(row));
      return x;
    }
  }

  // Interleaving stays inside lines, so columns 4 to 7 have changed places with 8 to 11.
  template <class T>
  CPU_OPS_INLINE static void reorder(Floats* panel) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const Floats first = shuffle<0, 1, 2, 3, 8, 9, 10, 11>(panel[0], panel[1]);
      panel[1] = shuffle<4, 5, 6, 7, 12, 13, 14, 15>(panel[0], panel[1]);
      panel[0] = first;
    }
  }

  // By hand, and in program order. GCC would pick forms that overwrite a factor, and move loads up, and then run
  // out of registers.
  CPU_OPS_INLINE static Floats accumulate(Floats sum, Floats left, Floats right) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(left), "x"(right));
    return sum;
  }

  static constexpr bool kDotsBytes = false;

  // Adds to each lane the two products of its int16.
  CPU_OPS_INLINE static Floats dot_pairs(Floats sum, Bits left, Bits right) {
    Bits products;
    asm volatile("vpmaddwd %2, %1, %0" : "=x"(products) : "x"(left), "x"(right));
    asm volatile("vpaddd %2, %1, %0" : "=x"(sum) : "x"(sum), "x"(products));
    return sum;
  }

  // Adds to each int16 the two products of its bytes: signed in `left`, and unsigned in `right`.
  CPU_OPS_INLINE static Floats dot_shorts(Floats sum, Bits left, Bits right) {
    asm volatile("vpaddw %2, %1, %0" : "=x"(sum) : "x"(sum), "x"(start_shorts(left, right)));
    return sum;
  }

  CPU_OPS_INLINE static Floats start_shorts(Bits left, Bits right) {
    Floats sum;
    asm volatile("vpmaddubsw %1, %2, %0" : "=x"(sum) : "x"(left), "x"(right));
    return sum;
  }

  // Adds the two int16 of each lane to a sum that stays in memory.
  CPU_OPS_INLINE static void add_shorts(Floats& sum, Floats shorts) {
    static constexpr Bits kOnes = 0x00010001 + Bits{};
    asm volatile("vpmaddwd %2, %1, %1\n\tvpaddd %0, %1, %1\n\tvmovups %1, %0" : "+m"(sum), "+x"(shorts) : "m"(kOnes));
  }

 private:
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
