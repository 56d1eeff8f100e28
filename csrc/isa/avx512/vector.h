// AVX-512 F, DQ, BW and VL: Skylake-X. The later AVX-512 ISAs use this type too, for float32 and float16.
// A function that has no comment here is explained in Vector or in Avx2.
#pragma once

#include "isa/avx2/vector.h"
#include "kernels/formats/quantized/tiles.h"

namespace cpu_ops {
namespace {

struct Avx512 : X86Vector<Avx512, 16> {
  static constexpr Features kNeeds = {
      .cpuid_1_ecx = Avx2::kNeeds.cpuid_1_ecx,
      .cpuid_7_ebx = Avx2::kNeeds.cpuid_7_ebx | 1U << 16 | 1U << 17 | 1U << 30 | 1U << 31,  // F, DQ, BW, VL
      .xcr0 = 0b11100110,  // The operating system also saves the mask registers and all of ZMM.
  };

  // 6x64 is 6 rows x 4 vectors = 24 accumulators, + 4 of B + 1 broadcast of A = 29 of the 32 registers. It does 24 FMAs
  // for 10 loads. 1x64 has only 4 accumulators. That is enough for Zen 4, which starts one 512-bit FMA in a cycle, and
  // on other CPUs it is still faster than memory can supply B.
  static constexpr int kNrPanels[] = {4, 4, 4, 4, 4, 4};

  // 6x64 is 24 accumulators + 4 of B + 1 of A + 1 product = 30 registers. A whole block of int16 words fits a slab only
  // if that is narrower.
  template <class Dot, quantized::Case kCase>
  static consteval auto quantized_tiles() {
    using namespace quantized;
    constexpr bool kIsNarrow = Dot::kStepK == 2 && kCase.a_type == AType::kInteger && !kCase.in_place;
    return std::conditional_t<kIsNarrow, BroadcastTiles<Dot, 8, 2>, BroadcastTiles<Dot, 6, 4>>();
  }

  // A row of a panel is one register, so eight rows leave room for the transpose.
  static constexpr int kMaxTransposingRows = 8;

  using Vector::load;
  using Vector::store;

  static constexpr bool kHasFma = true;
  CPU_OPS_INLINE static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  CPU_OPS_INLINE static float reduce_max(Floats x) { return Avx2::reduce_max(Avx2::max(half<0>(x), half<8>(x))); }
  CPU_OPS_INLINE static float reduce_sum(Floats x) { return Avx2::reduce_sum(half<0>(x) + half<8>(x)); }

  // This file uses masked intrinsics with a full mask. They compile to the same instructions as the plain ones, for
  // which GCC 12 gives a false warning about its own header.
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
    const __m256i next = _mm256_add_epi16(halves, _mm256_set1_epi16(0x80));
    return _mm512_maskz_cvtph_ps(kAll, halves ^ (next & _mm256_set1_epi16(0x4000)));
  }

  CPU_OPS_INLINE static Floats load_finite(const Float8E4M3* from) {
    const __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(read<__m128i>(from)), 7);
    return _mm512_maskz_cvtph_ps(kAll, halves & _mm256_set1_epi16(~0x4000));
  }

  CPU_OPS_INLINE static Ints load_signed_bytes(const void* from) {
    return bit_cast<Ints>(_mm512_maskz_cvtepi8_epi32(kAll, read<__m128i>(from)));
  }

  CPU_OPS_INLINE static void store_low_bytes(void* to, Bits x) {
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

  // Replaces each lane by that entry of a table of 16. It reads only the low 4 bits of an index.
  CPU_OPS_INLINE static Floats look_up_floats(const float* table, Bits indices) {
    return _mm512_maskz_permutexvar_ps(kAll, bit_cast<__m512i>(indices), read<Floats>(table));
  }

  CPU_OPS_INLINE static Floats from_float16(Bits half) {
    return _mm512_maskz_cvtph_ps(kAll, _mm512_maskz_cvtepi32_epi16(kAll, bit_cast<__m512i>(half)));
  }

  CPU_OPS_INLINE static void store_as_uint16(void* to, Bits x) {
    write(to, _mm512_maskz_cvtepi32_epi16(kAll, bit_cast<__m512i>(x)));
  }

  CPU_OPS_INLINE static void store(Float16* to, Floats x) {
    write(to, _mm512_maskz_cvtps_ph(kAll, x, _MM_FROUND_TO_NEAREST_INT));
  }

  // This stays with 256-bit vectors. A row of a 16-bit panel is no wider, and Intel CPUs have a second shuffle port
  // only up to that width.
  template <int kItemBytes, class Row>
  CPU_OPS_INLINE static void transpose(Row row, std::byte* panel) {
    Avx2::transpose<kItemBytes>(row, panel);
  }

  template <class T>
  CPU_OPS_INLINE static Bits load_subvectors(const T* first, Index stride) {
    return load_quarters(first, first + stride, first + 2 * stride, first + 3 * stride);
  }

  // This widens bfloat16 with a broadcast, which is only a load, and one shuffle. The usual zero-extension and shift
  // are two instructions, and on Intel each takes a port from the FMAs. So does the shuffle: with 4 of those to 24
  // FMAs, the microkernel can reach 86% of the peak there.
  template <int kAccumulators, class T>
  CPU_OPS_INLINE static Floats load_b(const T* from, int /*v*/) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const auto lanes = bit_cast<Bits>(lane_numbers<Avx512>());
      const Bits picks = (lanes % 4 + lanes / 8 * 4) * 0x02020000 + 0x0100ffff;
      return bit_cast<Floats>(look_up(bit_cast<Bits>(_mm512_maskz_broadcast_i32x8(kAll, read<__m256i>(from))), picks));
    } else {
      return load(from);
    }
  }

  // The shuffle stays inside subvectors, so load_b() swaps columns 4 to 7 with columns 8 to 11.
  template <class T>
  CPU_OPS_INLINE static void permute_columns(Floats* panel) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      *panel = __builtin_shufflevector(*panel, *panel, 0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15);
    }
  }

 protected:
  static constexpr __mmask16 kAll = 0xffff;

  // A masked broadcast is a load and a blend, and so needs no shuffle unit.
  CPU_OPS_INLINE static Bits load_quarters(const void* first, const void* second, const void* third,
                                           const void* fourth) {
    __m512i x = _mm512_maskz_broadcast_i32x4(kAll, read<__m128i>(first));
    x = _mm512_mask_broadcast_i32x4(x, 0x00f0, read<__m128i>(second));
    x = _mm512_mask_broadcast_i32x4(x, 0x0f00, read<__m128i>(third));
    return bit_cast<Bits>(_mm512_mask_broadcast_i32x4(x, 0xf000, read<__m128i>(fourth)));
  }

 private:
  // Returns the 8 lanes from lane kAt on.
  template <int kAt>
  CPU_OPS_INLINE static Avx2::Floats half(Floats x) {
    return __builtin_shufflevector(x, x, kAt, kAt + 1, kAt + 2, kAt + 3, kAt + 4, kAt + 5, kAt + 6, kAt + 7);
  }
};

}  // namespace
}  // namespace cpu_ops
