// AVX-512 with VNNI: Intel from Cascade Lake on. Only its integer kernels differ from those of Avx512.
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

  CPU_OPS_INLINE static Floats dot_bytes(Floats sum, Bits a, Bits b) {
    asm volatile("vpdpbusd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }

  CPU_OPS_INLINE static Floats dot_int16(Floats sum, Bits a, Bits b) {
    asm volatile("vpdpwssd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};

}  // namespace
}  // namespace cpu_ops
