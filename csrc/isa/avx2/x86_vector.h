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

  // The next five functions take the place of dot_bytes(). formats/quantized/int8_accumulators.h says how they are
  // used.
  static constexpr bool kHasByteDot = false;

  // Adds to each int32 of `sum` the dot product of that lane's two int16 in `a` and in `b`.
  CPU_OPS_INLINE static Floats dot_int16(Floats sum, Bits a, Bits b) {
    Bits products;
    asm volatile("vpmaddwd %2, %1, %0" : "=v"(products) : "v"(a), "v"(b));
    asm volatile("vpaddd %2, %1, %0" : "=v"(sum) : "v"(sum), "v"(products));
    return sum;
  }

  // Adds multiply_byte_pairs(a, b) to the int16 of `sum`.
  CPU_OPS_INLINE static Floats dot_byte_pairs(Floats sum, Bits a, Bits b) {
    asm volatile("vpaddw %2, %1, %0" : "=v"(sum) : "v"(sum), "v"(multiply_byte_pairs(a, b)));
    return sum;
  }

  // Returns in each int16 the dot product of its two signed bytes in `a` and its two unsigned bytes in `b`.
  CPU_OPS_INLINE static Floats multiply_byte_pairs(Bits a, Bits b) {
    Floats sum;
    asm volatile("vpmaddubsw %1, %2, %0" : "=v"(sum) : "v"(a), "v"(b));
    return sum;
  }

  // Returns in each int32 the sum of that lane's two int16.
  CPU_OPS_INLINE static Floats sum_int16_pairs(Floats shorts) {
    asm("vpmaddwd %2, %1, %0" : "=v"(shorts) : "v"(shorts), "m"(kOnes));
    return shorts;
  }

  // Adds both int16 of each lane of `shorts` to the int32 of `sum`, which stays in memory.
  CPU_OPS_INLINE static void add_int16_pairs(Floats& sum, Floats shorts) {
    asm volatile("vpmaddwd %2, %1, %1\n\tvpaddd %0, %1, %1\n\tvmovups %1, %0" : "+m"(sum), "+v"(shorts) : "m"(kOnes));
  }

 private:
  static constexpr Bits kOnes = 0x00010001 + Bits{};
};

}  // namespace
}  // namespace cpu_ops
