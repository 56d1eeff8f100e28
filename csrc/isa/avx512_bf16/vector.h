// AVX-512 with BF16 and VNNI: Zen 4 and 5.
//
// Recent Intel CPUs can run it too, but do not choose it. On Emerald Rapids, widening to float32 and using FMA is 1.4
// to 1.6 times as fast from 16 rows on.
#pragma once

#include "isa/avx512_vnni/vector.h"
#include "kernels/formats/quantized/winograd.h"

namespace cpu_ops {
namespace {

// vdpbf16ps adds two products of bfloat16 to each float32 lane. A pair of bfloat16 fills a lane, so the microkernels
// have the shapes and the register budget of Avx512's. They take two values of K at a time, and convert nothing.
struct Avx512Bf16 : Avx512Vnni {
  static constexpr Features kNeeds = {
      .cpuid_1_ecx = Avx512Vnni::kNeeds.cpuid_1_ecx,
      .cpuid_7_ebx = Avx512Vnni::kNeeds.cpuid_7_ebx,
      .cpuid_7_ecx = Avx512Vnni::kNeeds.cpuid_7_ecx,
      .cpuid_7_1_eax = kX86Bf16,
      .xcr0 = Avx512Vnni::kNeeds.xcr0,
  };

  using PackedA = BFloat16;
  static constexpr int kKMultiple = 2;
  static constexpr int kPrefetchStreams = 1;  // On Zen 4, one stream is up to 8% faster than two.

  // Zen has two integer adders that are idle beside the dots. With few rows they unpack codes, and with many they do
  // Winograd's additions. Where spans are short, C stays in registers too: 3x64 is 12 sums + 12 of C + 3 of A + 1 of B,
  // and 6x32 is 12 + 12 + 4 of B + 2 of A + 2 results of additions. The reaches are where the two ways tie on Zen 5.
  template <class Dot, quantized::Case kCase>
  static consteval auto quantized_tiles() {
    using namespace quantized;
    using ForShortSpans = BroadcastTiles<Dot, 3, 4, /*kHeld=*/12>;
    if constexpr (!Dot::kIsInteger || (kCase.a_type == AType::kInteger && kCase.codes == Codes::k8Bit)) {
      return Avx512::quantized_tiles<Dot, kCase>();
    } else if constexpr (kCase.codes == Codes::k12Bit) {
      return std::conditional_t<kCase.in_place, WithReach<BroadcastTiles<Dot, 6, 4>, 5>,
                                WinogradTiles<Dot, 8, 2, /*kPairs=*/4>>();
    } else if constexpr (kCase.a_type == AType::kInteger) {
      return std::conditional_t<kCase.in_place, WithReach<BroadcastTiles<Dot, 4, 4>, 1>, BroadcastTiles<Dot, 6, 4>>();
    } else if constexpr (a_limit(kCase.codes) < 127) {
      return std::conditional_t<kCase.in_place, WithReach<ForShortSpans, 3>,
                                WinogradTiles<Dot, 6, 2, /*kPairs=*/3, /*kHeld=*/12>>();
    } else {
      return WithReach<ForShortSpans, 1>();
    }
  }

  static constexpr Index kDecodePrefetchSteps = 36;

  // Adds (a1 + b2) . (a2 + b1) to `sum`. As one statement, it needs no more than two registers for the additions.
  template <class Element>
  CPU_OPS_INLINE static Floats dot_of_sums(Floats sum, Bits a1, Bits b2, Bits a2, Bits b1) {
    Bits first;
    Bits second;
    if constexpr (sizeof(Element) == 1) {
      asm volatile("vpaddb %3, %4, %1\n\tvpaddb %5, %6, %2\n\tvpdpbusd %2, %1, %0"
                   : "+v"(sum), "=&v"(first), "=v"(second)
                   : "v"(a1), "v"(b2), "v"(a2), "v"(b1));
    } else {
      asm volatile("vpaddw %3, %4, %1\n\tvpaddw %5, %6, %2\n\tvpdpwssd %2, %1, %0"
                   : "+v"(sum), "=&v"(first), "=v"(second)
                   : "v"(a1), "v"(b2), "v"(a2), "v"(b1));
    }
    return sum;
  }

  // This instruction flushes denormals to zero. That is fine for softmax weights, but outputs keep the inherited
  // store().
  CPU_OPS_INLINE static void store_a(BFloat16* to, Floats x) { write(to, _mm512_maskz_cvtneps_pbh(kAll, x)); }

  CPU_OPS_INLINE static Bits load_a(const BFloat16* from) { return read<std::uint32_t>(from) + Bits{}; }

  template <int kAccumulators>
  CPU_OPS_INLINE static Bits load_b(const BFloat16* from, int /*v*/) {
    return read<Bits>(from);
  }

  CPU_OPS_INLINE static Bits load_pairs(const BFloat16* row, Index stride) {
    const Bits picks = bit_cast<Bits>(lane_numbers<Avx512>()) * 0x10001 + 0x200000;
    return bit_cast<Bits>(_mm512_permutex2var_epi16(_mm512_castsi256_si512(read<__m256i>(row)),
                                                    bit_cast<__m512i>(picks),
                                                    _mm512_castsi256_si512(read<__m256i>(row + stride))));
  }

  // Replaces each 16-bit half of `indices` by that entry of a table of 64. It reads only the low 6 bits of an index.
  CPU_OPS_INLINE static Bits look_up_halves(const std::uint16_t* table, Bits indices) {
    return bit_cast<Bits>(
        _mm512_permutex2var_epi16(read<__m512i>(table), bit_cast<__m512i>(indices), read<__m512i>(table + 32)));
  }

  // A K step of a panel is one whole vector, and Zen shuffles 512 bits as fast as 256.
  template <int kItemBytes, class Row>
  CPU_OPS_INLINE static void transpose(Row row, std::byte* panel) {
    if constexpr (kItemBytes == 4) {
      Bits words[4];
      CPU_OPS_UNROLL
      for (int i = 0; i < 4; ++i) words[i] = load_quarters(row(i), row(i + 4), row(i + 8), row(i + 12));
      interleave<4>(words);
      CPU_OPS_UNROLL
      for (int i = 0; i < 4; ++i) write(panel + i * sizeof(Bits), words[i]);
    } else {
      Avx512Vnni::transpose<kItemBytes>(row, panel);
    }
  }

  // Unlike Avx512's, this load_b() keeps the columns in order.
  template <class T>
  CPU_OPS_INLINE static void permute_columns(Floats* /*panel*/) {}

  CPU_OPS_INLINE static Floats accumulate(Floats sum, Bits a, Bits b) {
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};

}  // namespace
}  // namespace cpu_ops
