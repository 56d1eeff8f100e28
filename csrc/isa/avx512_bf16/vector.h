// AVX-512 with BF16 and VNNI: Zen 4 and 5.
#pragma once

#include "isa/avx512_vnni/vector.h"

namespace cpu_ops {
namespace {

// vdpbf16ps adds two products to each lane. A pair fills a lane, so the tiles are those of float32 at half the
// depth, with nothing to convert.
struct Avx512Bf16 : Avx512Vnni {
  static constexpr Features kNeeds = {
      .cpuid_1_ecx = Avx512Vnni::kNeeds.cpuid_1_ecx,
      .cpuid_7_ebx = Avx512Vnni::kNeeds.cpuid_7_ebx,
      .cpuid_7_ecx = Avx512Vnni::kNeeds.cpuid_7_ecx,
      .cpuid_7_1_eax = kX86Bf16,
      .xcr0 = Avx512Vnni::kNeeds.xcr0,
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

  template <class T>
  CPU_OPS_INLINE static void reorder(Floats* /*panel*/) {}

  CPU_OPS_INLINE static Floats accumulate(Floats sum, Bits left, Bits right) {
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
    return sum;
  }
};

}  // namespace
}  // namespace cpu_ops
