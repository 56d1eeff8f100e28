// AVX-512 with BF16 and VNNI: Zen 4 and 5, and Cooper Lake and later.
#pragma once

#include "isa/avx512/vector.h"

namespace cpu_ops {
namespace {

// vdpbf16ps adds two products to each lane. A pair fills a lane, so the tiles are those of float32 at half the
// depth, with nothing to convert.
struct Avx512Bf16 : Avx512 {
  static constexpr Features kNeeds = {
      .cpuid_1_ecx = Avx512::kNeeds.cpuid_1_ecx,
      .cpuid_7_ebx = Avx512::kNeeds.cpuid_7_ebx,
      .cpuid_7_ecx = 1U << 11,   // VNNI
      .cpuid_7_1_eax = 1U << 5,  // BF16
      .xcr0 = Avx512::kNeeds.xcr0,
  };

  using Left = BFloat16;
  static constexpr int kPack = 2;
  static constexpr int kPrefetchStreams = 1;  // Up to 8% faster on Zen 4.

  // This conversion flushes denormals, so outputs keep to the parent's.
  CPU_OPS_INLINE static void store_left(BFloat16* to, Floats x) { write(to, _mm512_maskz_cvtneps_pbh(kAll, x)); }

  CPU_OPS_INLINE static Bits load_left(const BFloat16* from) { return read<std::uint32_t>(from) + Bits{}; }

  template <int kSums>
  CPU_OPS_INLINE static Bits load_right(const BFloat16* from, int /*v*/) {
    return read<Bits>(from);
  }

  CPU_OPS_INLINE static Floats accumulate(Floats sum, Bits left, Bits right) {
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
    return sum;
  }

  static constexpr bool kDotsBytes = true;
  static constexpr int kIntegerPanels[] = {4, 4, 4, 4, 4, 4};

  template <int kBits>
  CPU_OPS_INLINE static Floats dot_bytes(Floats sum, Bits left, Bits right) {
    asm volatile("vpdpbusd %1, %2, %0" : "+v"(sum) : "v"(left), "v"(right));
    return sum;
  }
};

}  // namespace
}  // namespace cpu_ops
