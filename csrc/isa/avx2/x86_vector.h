// The multiply instructions that AVX2 and AVX-512 share. Only the width of their registers differs.
#pragma once

#include "kernels/simd/vector.h"

namespace cpu_ops {
namespace {

template <class Self, int kWidth>
struct X86Vector : Vector<Self, kWidth> {
  using typename Vector<Self, kWidth>::Floats;
  using typename Vector<Self, kWidth>::Bits;

  // This is volatile assembly, which fixes both the form of the instruction and its place in the loop. Given an
  // intrinsic, GCC picks forms that overwrite a factor and moves loads earlier, and then has to spill accumulators.
  CPU_OPS_INLINE static Floats accumulate(Floats sum, Floats a, Floats b) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }

  CPU_OPS_INLINE static Floats dot_int16(Floats sum, Bits a, Bits b) {
    Bits products;
    asm volatile("vpmaddwd %2, %1, %0" : "=v"(products) : "v"(a), "v"(b));
    asm volatile("vpaddd %2, %1, %0" : "=v"(sum) : "v"(sum), "v"(products));
    return sum;
  }

  // The next two functions take the place of dot_bytes(). formats/quantized/dots.h says how they are used.
  static constexpr bool kHasByteDot = false;

  // Adds to each int16 of `sum` the dot product of its two signed bytes in `a` and its two unsigned bytes in `b`.
  CPU_OPS_INLINE static Floats dot_byte_pairs(Floats sum, Bits a, Bits b) {
    Bits products;
    asm volatile("vpmaddubsw %1, %2, %0" : "=v"(products) : "v"(a), "v"(b));
    asm volatile("vpaddw %2, %1, %0" : "=v"(sum) : "v"(sum), "v"(products));
    return sum;
  }

  // Returns in each int32 the sum of that lane's two int16.
  CPU_OPS_INLINE static Floats sum_int16_pairs(Floats shorts) {
    asm("vpmaddwd %2, %1, %0" : "=v"(shorts) : "v"(shorts), "m"(kOnes));
    return shorts;
  }

 private:
  static constexpr Bits kOnes = 0x00010001 + Bits{};
};

}  // namespace
}  // namespace cpu_ops
