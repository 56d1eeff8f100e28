// VSX of Power ISA 3.0: POWER9.
#pragma once

#include "contract/features.h"
#include "kernels/formats/quantized/tiles.h"

namespace cpu_ops {
namespace {

struct Vsx : Vector<Vsx, 4> {
  static constexpr Features kNeeds = {.hwcap = kPowerVsx, .hwcap2 = kPowerIsa30};

  // 8x16 is 8 rows x 4 vectors = 32 accumulators, + 4 of B + 1 broadcast of A = 37 of the 64 registers. Integer
  // instructions, which widen B, can reach only the upper 32, so the accumulators must leave room there. Two FMA pipes
  // with a latency of 7 cycles need 14 independent accumulators, and every shape has at least 16.
  static constexpr int kNrPanels[] = {4, 2, 2, 2, 1, 1, 1, 1};

  // Integers must be in the upper 32 registers. 5x16 is 20 accumulators + 4 of B + 1 of A, and masks. The floats of C
  // can be in the lower 32.
  template <class Dot, quantized::Case kCase>
  static consteval auto quantized_tiles() {
    return quantized::BroadcastTiles<Dot, 5, 1, /*kHeld=*/20>();
  }

  static constexpr Index kDecodedK = 1024;
  static constexpr bool kShiftsBytes = true;

  // A cache line is 128 bytes, and a step of the prefetcher is 6 instructions.
  static constexpr int kBytesPerPrefetch = 256;

  using Vector::load;
  using Vector::store;

  static constexpr bool kHasFma = true;
  CPU_OPS_INLINE static Floats fma(Floats a, Floats b, Floats c) { return __builtin_vsx_xvmaddasp(a, b, c); }
  CPU_OPS_INLINE static Floats max(Floats a, Floats b) { return __builtin_vsx_xvmaxsp(a, b); }

  CPU_OPS_INLINE static float reduce_max(Floats x) {
    x = max(x, shuffle<2, 3, 0, 1>(x, x));
    return max(x, shuffle<1, 0, 3, 2>(x, x))[0];
  }

  CPU_OPS_INLINE static float reduce_sum(Floats x) {
    x += shuffle<2, 3, 0, 1>(x, x);
    return (x + shuffle<1, 0, 3, 2>(x, x))[0];
  }

  // Power has no 64-bit vectors. So GCC would compile the generic forms of the next three functions to scalar code,
  // which moves one value at a time.
  CPU_OPS_INLINE static Bits widen(const void* from) { return zip<2, false>(load_twice(from), Bits{}); }
  CPU_OPS_INLINE static Floats load(const BFloat16* from) {
    return bit_cast<Floats>(zip<2, false>(Bits{}, load_twice(from)));
  }

  CPU_OPS_INLINE static void store_as_uint16(void* to, Bits x) {
    const auto halves = bit_cast<Lanes<std::uint16_t, 8>>(x);
    write(to, bit_cast<Lanes<double, 2>>(shuffle<0, 2, 4, 6, 8, 10, 12, 14>(halves, halves))[1]);
  }

  CPU_OPS_INLINE static Floats from_float16(Bits half) {
    Floats x;
    asm("xvcvhpsp %x0, %x1" : "=wa"(x) : "wa"(half));
    return x;
  }

  CPU_OPS_INLINE static void store(Float16* to, Floats x) {
    Bits half;
    asm("xvcvsphp %x0, %x1" : "=wa"(half) : "wa"(x));
    store_as_uint16(to, half);
  }

  CPU_OPS_INLINE static Bits look_up(Bits table, Bits indices) {
    Bits picked;
    asm("vpermr %0, %1, %1, %2" : "=v"(picked) : "v"(table), "v"(indices));
    return picked;
  }

  // This loads and broadcasts in one instruction. GCC sometimes uses a scalar load instead, which on Power widens to
  // float64, and then has to convert back.
  CPU_OPS_INLINE static Floats load_a(const float* from) {
    Floats x;
    asm("lxvwsx %x0, %y1" : "=wa"(x) : "Z"(*from));
    return x;
  }

  // This is volatile assembly, which fixes both the form of the instruction and its place in the loop. Given an
  // intrinsic, GCC picks the form that overwrites a factor, and copies registers to make up for it.
  CPU_OPS_INLINE static Floats accumulate(Floats sum, Floats a, Floats b) {
    asm volatile("xvmaddasp %x0, %x1, %x2" : "+wa"(sum) : "wa"(a), "wa"(b));
    return sum;
  }

  CPU_OPS_INLINE static Floats dot_bytes(Floats sum, Bits a, Bits b) {
    asm volatile("vmsummbm %0, %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }

  CPU_OPS_INLINE static Floats dot_int16(Floats sum, Bits a, Bits b) {
    asm volatile("vmsumshm %0, %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }

 private:
  CPU_OPS_INLINE static Bits load_twice(const void* from) {
    const auto four = read<std::uint64_t>(from);
    return bit_cast<Bits>(Lanes<std::uint64_t, 2>{four, four});
  }
};

}  // namespace
}  // namespace cpu_ops
