// AVX2 with AVX-VNNI: Intel's cores that lack AVX-512, from Alder Lake on. Only its integer kernels differ from those
// of Avx2.
#pragma once

#include "isa/avx2/vector.h"

namespace cpu_ops {
namespace {

struct Avx2Vnni : Avx2 {
  static constexpr Features kNeeds = {
      .cpuid_1_ecx = Avx2::kNeeds.cpuid_1_ecx,
      .cpuid_7_ebx = Avx2::kNeeds.cpuid_7_ebx,
      .cpuid_7_1_eax = 1U << 4,  // AVX-VNNI
      .xcr0 = Avx2::kNeeds.xcr0,
  };

  static constexpr bool kHasByteDot = true;

  // Without the prefix, the assembler would take the instructions of AVX-512 that have these names.
  CPU_OPS_INLINE static Floats dot_bytes(Floats sum, Bits a, Bits b) {
    asm volatile("%{vex%} vpdpbusd %1, %2, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
  }

  CPU_OPS_INLINE static Floats dot_int16(Floats sum, Bits a, Bits b) {
    asm volatile("%{vex%} vpdpwssd %1, %2, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
  }
};

}  // namespace
}  // namespace cpu_ops
