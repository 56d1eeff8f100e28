// AVX-512 with VNNI: Intel from Cascade Lake on. Only its int8 kernels differ from those of Avx512.
#pragma once

#include "isa/avx512/vector.h"

namespace cpu_ops {
namespace {

struct Avx512Vnni : Avx512 {
  static constexpr Features kNeeds = {
      .cpuid_1_ecx = Avx512::kNeeds.cpuid_1_ecx,
      .cpuid_7_ebx = Avx512::kNeeds.cpuid_7_ebx,
      .cpuid_7_ecx = 1U << 11,  // VNNI
      .xcr0 = Avx512::kNeeds.xcr0,
  };

  static constexpr bool kHasByteDot = true;

  // vpdpbusd adds straight to its accumulator. 6x64 is 24 accumulators + 4 of B + 1 of A + 1 mask for int4 = 30
  // registers.
  static constexpr int kInt8NrPanels[] = {4, 4, 4, 4, 4, 4};

  template <int kBits>
  CPU_OPS_INLINE static Floats dot_bytes(Floats sum, Bits a, Bits b) {
    asm volatile("vpdpbusd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};

}  // namespace
}  // namespace cpu_ops
