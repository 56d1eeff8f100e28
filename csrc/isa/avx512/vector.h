// AVX-512 F, DQ, BW and VL: Skylake-X and later, and Zen 4 and 5 outside bfloat16.
#pragma once

#include "isa/avx2/vector.h"

namespace cpu_ops {
namespace {

struct Avx512 : Vector<Avx512, 16> {
  static constexpr Features kNeeds = {
      .cpuid_1_ecx = Avx2::kNeeds.cpuid_1_ecx,
      .cpuid_7_ebx = Avx2::kNeeds.cpuid_7_ebx | 1U << 16 | 1U << 17 | 1U << 30 | 1U << 31,  // F, DQ, BW, VL
      .xcr0 = 0b11100110,  // The system saves the masks and all of ZMM too.
  };

  // 6 rows x 4 vectors = 24 sums, + 4 weights + 1 broadcast, of 32 registers. That is 10 loads to 24 FMAs.
  // One row has 4 sums: enough for Zen 4's one FMA a cycle, and elsewhere more than memory can feed.
  static constexpr int kTilePanels[] = {4, 4, 4, 4, 4, 4};
  static constexpr int kDecodingPanels[] = {4, 4, 4, 4};
  static constexpr int kIntegerPanels[] = {4, 4, 4, 4};

  using Vector::load;
  using Vector::store;

  static constexpr bool kFused = true;
  CPU_OPS_INLINE static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  CPU_OPS_INLINE static float reduce_max(Floats x) { return Avx2::reduce_max(Avx2::max(half<0>(x), half<8>(x))); }
  CPU_OPS_INLINE static float reduce_sum(Floats x) { return Avx2::reduce_sum(half<0>(x) + half<8>(x)); }

  // The masked forms make the same instructions, and spare GCC 12 a false warning about its own header.
  CPU_OPS_INLINE static Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(kAll, a, b); }

  CPU_OPS_INLINE static Bits widen(const void* from) {
    return bit_cast<Bits>(_mm512_maskz_cvtepu16_epi32(kAll, read<__m256i>(from)));
  }

  CPU_OPS_INLINE static Floats load(const Float16* from) { return _mm512_maskz_cvtph_ps(kAll, read<__m256i>(from)); }

  CPU_OPS_INLINE static Floats load(const Float8E5M2* from) {
    return _mm512_maskz_cvtph_ps(kAll, _mm256_slli_epi16(_mm256_cvtepi8_epi16(read<__m128i>(from)), 8));
  }

  CPU_OPS_INLINE static Floats load(const Float8E4M3* from) {
    const __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(read<__m128i>(from)), 7);
    return _mm512_maskz_cvtph_ps(kAll, halves & _mm256_set1_epi16(~0x4000));
  }

  CPU_OPS_INLINE static Ints widen_bytes(const void* from) {
    return bit_cast<Ints>(_mm512_maskz_cvtepi8_epi32(kAll, read<__m128i>(from)));
  }

  CPU_OPS_INLINE static void narrow_bytes(void* to, Bits x) {
    write(to, _mm512_maskz_cvtepi32_epi8(kAll, bit_cast<__m512i>(x)));
  }

  CPU_OPS_INLINE static Ints byte_to_top(Bits x, int byte) {
    if (byte == 0 || byte == 3) return Vector::byte_to_top(x, byte);
    const Bits picks = (bit_cast<Bits>(lane_numbers<Avx512>()) % 4 * 4 + byte) << 24 | 0xffffff;
    return bit_cast<Ints>(_mm512_shuffle_epi8(bit_cast<__m512i>(x), bit_cast<__m512i>(picks)));
  }

  CPU_OPS_INLINE static Bits look_up(Bits table, Bits indices) {
    return bit_cast<Bits>(_mm512_shuffle_epi8(bit_cast<__m512i>(table), bit_cast<__m512i>(indices)));
  }

  CPU_OPS_INLINE static Floats from_float16(Bits half) {
    return _mm512_maskz_cvtph_ps(kAll, _mm512_maskz_cvtepi32_epi16(kAll, bit_cast<__m512i>(half)));
  }

  CPU_OPS_INLINE static void narrow(void* to, Bits x) {
    write(to, _mm512_maskz_cvtepi32_epi16(kAll, bit_cast<__m512i>(x)));
  }

  CPU_OPS_INLINE static void store(Float16* to, Floats x) {
    write(to, _mm512_maskz_cvtps_ph(kAll, x, _MM_FROUND_TO_NEAREST_INT));
  }

  // A row of a 16-bit panel is 256 bits, and Intel has a second shuffle port only at that width.
  template <int kUnit, class Row>
  CPU_OPS_INLINE static void transpose(Row row, std::byte* panel) {
    Avx2::transpose<kUnit>(row, panel);
  }

  template <class T>
  CPU_OPS_INLINE static Bits load_lines(const T* first, Index stride) {
    return __builtin_shufflevector(Avx2::load_lines(first, stride), Avx2::load_lines(first + 2 * stride, stride), 0, 1,
                                   2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  }

  // On Intel, widening and shifting would each take an FMA's port. A broadcast is only a load, and leaves one shuffle.
  template <int kSums, class T>
  CPU_OPS_INLINE static Floats load_right(const T* from, int /*v*/) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const auto lanes = bit_cast<Bits>(lane_numbers<Avx512>());
      const Bits picks = (lanes % 4 + lanes / 8 * 4) * 0x02020000 + 0x0100ffff;
      return bit_cast<Floats>(look_up(bit_cast<Bits>(_mm512_maskz_broadcast_i32x8(kAll, read<__m256i>(from))), picks));
    } else {
      return load(from);
    }
  }

  // Shuffles stay inside lines, so columns 4 to 7 have changed places with 8 to 11.
  template <class T>
  CPU_OPS_INLINE static void reorder(Floats* panel) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      *panel = __builtin_shufflevector(*panel, *panel, 0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15);
    }
  }

  // By hand, for the reason that Avx2 gives.
  CPU_OPS_INLINE static Floats accumulate(Floats sum, Floats left, Floats right) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
    return sum;
  }

  static constexpr bool kDotsBytes = false;

  CPU_OPS_INLINE static Floats dot_pairs(Floats sum, Bits left, Bits right) {
    Bits products;
    asm volatile("vpmaddwd %2, %1, %0" : "=v"(products) : "v"(left), "v"(right));
    asm volatile("vpaddd %2, %1, %0" : "=v"(sum) : "v"(sum), "v"(products));
    return sum;
  }

  CPU_OPS_INLINE static Floats dot_shorts(Floats sum, Bits left, Bits right) {
    asm volatile("vpaddw %2, %1, %0" : "=v"(sum) : "v"(sum), "v"(start_shorts(left, right)));
    return sum;
  }

  CPU_OPS_INLINE static Floats start_shorts(Bits left, Bits right) {
    Floats sum;
    asm volatile("vpmaddubsw %1, %2, %0" : "=v"(sum) : "v"(left), "v"(right));
    return sum;
  }

  // Adds the two int16 of each lane to a sum that stays in memory.
  CPU_OPS_INLINE static void add_shorts(Floats& sum, Floats shorts) {
    static constexpr Bits kOnes = 0x00010001 + Bits{};
    asm volatile("vpmaddwd %2, %1, %1\n\tvpaddd %0, %1, %1\n\tvmovups %1, %0" : "+m"(sum), "+v"(shorts) : "m"(kOnes));
  }

 protected:
  static constexpr __mmask16 kAll = 0xffff;

 private:
  template <int kAt>
  CPU_OPS_INLINE static Avx2::Floats half(Floats x) {
    return __builtin_shufflevector(x, x, kAt, kAt + 1, kAt + 2, kAt + 3, kAt + 4, kAt + 5, kAt + 6, kAt + 7);
  }
};

}  // namespace
}  // namespace cpu_ops
