// NEON (Advanced SIMD), with only the instructions that every ARMv8.0 CPU has.
#pragma once

#include <arm_neon.h>

#include "contract/features.h"
#include "isa/neon/tiles.h"

namespace cpu_ops {
namespace {

template <class V, class T, int kMr, int kPanels>
struct LaneAccumulators;

struct Neon : Vector<Neon, 4> {
  static constexpr Features kNeeds = {.hwcap = kArmAsimd};

  // 6x16 is 6 rows x 4 vectors = 24 accumulators, + 6 of A + 2 of B = all 32 registers. Neoverse V and Apple cores have
  // four FMA pipes with a latency of 4 cycles, so they need 16 independent accumulators. Every shape but 3x16 has that
  // many.
  static constexpr int kNrPanels[] = {4, 2, 1, 1, 1, 1};

  template <class T, int kMr, int kPanels>
  using Accumulators = LaneAccumulators<Neon, T, kMr, kPanels>;

  // A step of the prefetcher is 6 instructions. With 128-bit vectors it would be a large share of the loop, if there
  // were one for every 8 vectors of B.
  static constexpr int kBytesPerPrefetch = 256;
  static constexpr int kPrefetchStreams = 1;

  // Without SDOT, 3x16 is 12 accumulators, and the other registers hold the operands and their int16 products.
  template <class Dot, quantized::Case kCase>
  static consteval auto quantized_tiles() {
    using namespace quantized;
    return std::conditional_t<Dot::kStepK == 4, BroadcastTiles<Dot, 3, 1>, LaneTiles<Dot, wide_rows<Dot>(kCase)>>();
  }

  static constexpr Index kDecodedK = 2048;
  static constexpr bool kShiftsBytes = true;

  using Vector::load;
  using Vector::store;

  static constexpr bool kHasFma = true;
  CPU_OPS_INLINE static Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  CPU_OPS_INLINE static Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
  CPU_OPS_INLINE static float reduce_max(Floats x) { return vmaxvq_f32(x); }
  CPU_OPS_INLINE static float reduce_sum(Floats x) { return vaddvq_f32(x); }

  CPU_OPS_INLINE static Floats load(const BFloat16* from) {
    return bit_cast<Floats>(vshll_n_u16(read<Halves>(from), 16));
  }
  CPU_OPS_INLINE static Floats load(const Float16* from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(read<Halves>(from)));
  }
  CPU_OPS_INLINE static Floats from_float16(Bits half) { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(half))); }
  CPU_OPS_INLINE static Bits widen(const void* from) { return vmovl_u16(read<Halves>(from)); }
  CPU_OPS_INLINE static void store_as_uint16(void* to, Bits x) { write(to, vmovn_u32(x)); }
  CPU_OPS_INLINE static void store(Float16* to, Floats x) { write(to, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

  // GCC makes an LDP or an STP of two moves only if nothing comes between them. This makes both values live at once.
  template <class Value>
  CPU_OPS_INLINE static void pair_up(Value first, Value second) {
    asm volatile("" : : "w"(first), "w"(second));
  }

  CPU_OPS_INLINE static void load_pair(Floats* from, Floats& first, Floats& second) {
    asm volatile("" : "+m"(from[0]), "+m"(from[1]));
    first = from[0];
    second = from[1];
    asm volatile("" : "+w"(first), "+w"(second));
  }

  // Broadcasts values[i]. A multiply can take it from its lane, so one load serves four. That may reach past the array.
  CPU_OPS_INLINE static Floats broadcast_from_four(const float* values, int i) {
    Floats four = load(values + i / 4 * 4);
    asm("" : "+w"(four));  // Or GCC would load each lane by itself.
    return vdupq_n_f32(four[i % 4]);
  }

  // x * values[i]. Given a broadcast that has several uses, GCC would keep it in a register of its own.
  CPU_OPS_INLINE static Floats multiply_by_one_of_four(Floats x, const float* values, int i) {
    const Floats four = load(values + i / 4 * 4);
    Floats product;
    if (i % 4 == 0) asm("fmul %0.4s, %1.4s, %2.s[0]" : "=w"(product) : "w"(x), "w"(four));
    if (i % 4 == 1) asm("fmul %0.4s, %1.4s, %2.s[1]" : "=w"(product) : "w"(x), "w"(four));
    if (i % 4 == 2) asm("fmul %0.4s, %1.4s, %2.s[2]" : "=w"(product) : "w"(x), "w"(four));
    if (i % 4 == 3) asm("fmul %0.4s, %1.4s, %2.s[3]" : "=w"(product) : "w"(x), "w"(four));
    return product;
  }

  // Loads two vectors. Except for float8, that is one load instruction.
  template <class T>
  CPU_OPS_INLINE static float32x4x2_t load_two(const T* from) {
    Floats first = load(from);
    Floats second = load(from + kLanes);
    pair_up(first, second);
    return {first, second};
  }
  CPU_OPS_INLINE static float32x4x2_t load_two(const BFloat16* from) {
    const auto both = read<uint16x8_t>(from);
    const auto second = bit_cast<Floats>(vshll_high_n_u16(both, 16));
    return {bit_cast<Floats>(vshll_n_u16(vget_low_u16(both), 16)), second};
  }
  CPU_OPS_INLINE static float32x4x2_t load_two(const Float16* from) {
    const auto both = vreinterpretq_f16_u16(read<uint16x8_t>(from));
    const Floats second = vcvt_high_f32_f16(both);
    return {vcvt_f32_f16(vget_low_f16(both)), second};
  }

  // A is loaded as a scalar, since FMLA can multiply by one lane of a register. A broadcast would occupy a vector pipe.
  CPU_OPS_INLINE static float load_a(const float* from) { return *from; }

  // This is volatile assembly, which fixes its place in the loop. Given an intrinsic, GCC moves loads earlier until it
  // has to spill accumulators.
  CPU_OPS_INLINE static Floats accumulate(Floats sum, float a, Floats b) {
    asm volatile("fmla %0.4s, %2.4s, %1.s[0]" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
  }

  // Bytes 0 and 3 need only a shift or a mask. For the other two, one table look-up does the work of both.
  CPU_OPS_INLINE static Ints byte_to_top(Bits x, int byte) {
    if (byte == 0 || byte == 3) return Vector::byte_to_top(x, byte);
    const Bits picks = Bits{0x00ffffff, 0x04ffffff, 0x08ffffff, 0x0cffffff} + (byte << 24);
    return bit_cast<Ints>(vqtbl1q_u8(bit_cast<uint8x16_t>(x), bit_cast<uint8x16_t>(picks)));
  }

  CPU_OPS_INLINE static Bits look_up(Bits table, Bits indices) {
    return bit_cast<Bits>(vqtbl1q_u8(bit_cast<uint8x16_t>(table), bit_cast<uint8x16_t>(indices)));
  }

  static constexpr bool kDotsSignedBytes = true;

  template <int kFractionBits>
  CPU_OPS_INLINE static Floats from_fixed_point(Bits x) {
    if constexpr (kFractionBits == 0) {
      return vcvtq_f32_s32(bit_cast<Ints>(x));
    } else {
      return vcvtq_n_f32_s32(bit_cast<Ints>(x), kFractionBits);
    }
  }

  // The products are widened before they are added, because 2 * (-128 * -128) does not fit int16.
  CPU_OPS_INLINE static Floats dot_bytes(Floats sum, Bits a, Bits b) {
    const auto x = bit_cast<int8x16_t>(a);
    const auto codes = bit_cast<int8x16_t>(b);
    const int16x8_t low = vmull_s8(vget_low_s8(x), vget_low_s8(codes));
    const int16x8_t high = vmull_high_s8(x, codes);
    asm volatile("add %0.4s, %0.4s, %1.4s" : "+w"(sum) : "w"(vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high))));
    return sum;
  }

  // SMLAL takes the first value of each column's pair from the low half, and SMLAL2 the second from the high half.
  CPU_OPS_INLINE static Bits order_int16_pairs(Bits b) {
    const auto halves = bit_cast<uint16x8_t>(b);
    return bit_cast<Bits>(shuffle<0, 2, 4, 6, 1, 3, 5, 7>(halves, halves));
  }
};

// The float microkernel. FMLA can multiply by any lane of a register, so one load of each row of A serves four values
// of K. The remainder of K takes them one at a time, as BroadcastAccumulators does.
template <class V, class T, int kMr, int kPanels>
struct LaneAccumulators : BroadcastAccumulators<V, T, kMr, kPanels> {
  using Floats = typename V::Floats;
  static constexpr int kUnrollK = V::kLanes;

  template <int kCount>
  CPU_OPS_INLINE void add(RowMajorBlock<float> a, const T* b, Index b_stride) {
    if constexpr (kCount < kUnrollK) {
      LaneAccumulators::BroadcastAccumulators::template add<kCount>(a, b, b_stride);
    } else {
      Floats rows[kMr];
      CPU_OPS_UNROLL
      for (int r = 0; r < kMr; ++r) rows[r] = V::load(a.at(r, 0));
      add_lane<0>(rows, b, b_stride);
      add_lane<1>(rows, b, b_stride);
      add_lane<2>(rows, b, b_stride);
      add_lane<3>(rows, b, b_stride);
    }
  }

 private:
  template <int kLane>
  CPU_OPS_INLINE void add_lane(const Floats (&rows)[kMr], const T* b, Index b_stride) {
    CPU_OPS_UNROLL
    for (int n = 0; n < kPanels * kPanel; n += 2 * V::kLanes) {
      const float32x4x2_t two = V::load_two(b + n / kPanel * b_stride + kLane * kPanel + n % kPanel);
      CPU_OPS_UNROLL
      for (int i = 0; i < 2 * kMr; ++i) {
        asm volatile("fmla %0.4s, %1.4s, %2.s[%3]"
                     : "+w"(this->sums[i % kMr][n / V::kLanes + i / kMr])
                     : "w"(two.val[i / kMr]), "w"(rows[i % kMr]), "i"(kLane));
      }
    }
  }
};

}  // namespace
}  // namespace cpu_ops
