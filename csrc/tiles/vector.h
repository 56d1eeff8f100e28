// The vector type that kernels are written over.
//
// Vector<lanes> is the whole interface, and a working implementation in the compiler's generic vectors. An
// ISA derives from it and replaces the operations for which it has better instructions. Arithmetic,
// comparisons and `mask ? a : b` are the operators of the generic vectors themselves.
#pragma once

#include <type_traits>

#include "tiles/base.h"

namespace cpu_ops {
namespace {

template <class Lane, int kLanes>
struct GenericVector {
  // GCC ignores this attribute on an alias of a dependent type, and honours it on a typedef.
  typedef Lane Type __attribute__((vector_size(kLanes * sizeof(Lane))));  // NOLINT(modernize-use-using)
};

template <class Lane, int kLanes>
using Lanes = typename GenericVector<Lane, kLanes>::Type;

// Picks lanes of a and b, numbered as if the two were one vector.
template <int... kPicks, class Value>
CPU_OPS_INLINE Value shuffle(Value a, Value b) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(a, b, kPicks...);
#else
  return __builtin_shuffle(a, b, decltype(a == b){kPicks...});
#endif
}

template <int kWidth>
struct Vector {
  static constexpr int kLanes = kWidth;
  static_assert(kPanel % kLanes == 0);

  using Floats = Lanes<float, kLanes>;
  using Ints = Lanes<std::int32_t, kLanes>;
  using Bits = Lanes<std::uint32_t, kLanes>;
  using Halves = Lanes<std::uint16_t, kLanes>;

  CPU_OPS_INLINE static Floats broadcast(float x) { return x - Floats{}; }

  // a * b + c. An ISA may round once or twice, as long as it always does the same.
  CPU_OPS_INLINE static Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

  // Either operand, if one is NaN.
  CPU_OPS_INLINE static Floats max(Floats a, Floats b) { return a > b ? a : b; }

  CPU_OPS_INLINE static float reduce_max(Floats x) {
    float result = x[0];
    for (int i = 1; i < kLanes; ++i) result = x[i] > result ? x[i] : result;
    return result;
  }

  CPU_OPS_INLINE static float reduce_sum(Floats x) {
    float result = x[0];
    for (int i = 1; i < kLanes; ++i) result += x[i];
    return result;
  }

  // Loads are exact, and need no alignment.
  CPU_OPS_INLINE static Floats load(const float* from) { return read<Floats>(from); }

  CPU_OPS_INLINE static Floats load(const BFloat16* from) { return bit_cast<Floats>(widen(from) << 16); }

  CPU_OPS_INLINE static Floats load(const Float16* from) {
    const Bits half = widen(from);
    const Bits magnitude = half & 0x7fff;
    const Bits normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kRebias + Bits{} : kRebias + Bits{});
    const Floats denormal = __builtin_convertvector(bit_cast<Ints>(magnitude), Floats) * 0x1p-24F;
    return bit_cast<Floats>((magnitude < 0x400 ? bit_cast<Bits>(denormal) : normal) | (half & 0x8000) << 16);
  }

  // Stores round to nearest even, and keep a NaN a NaN.
  CPU_OPS_INLINE static void store(float* to, Floats x) { write(to, x); }

  CPU_OPS_INLINE static void store(BFloat16* to, Floats x) { narrow(to, round_to_bfloat16(x)); }

  CPU_OPS_INLINE static void store(Float16* to, Floats x) {
    const Bits bits = bit_cast<Bits>(x);
    const Bits magnitude = bits & 0x7fffffff;
    const Bits normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // The last place of 0.5 is float16's smallest step, so the addition does the rounding.
    const Bits denormal = bit_cast<Bits>(bit_cast<Floats>(magnitude) + 0.5F) - bit_cast<std::uint32_t>(0.5F);
    Bits half = magnitude < bit_cast<std::uint32_t>(0x1p-14F) ? denormal : normal;
    half = magnitude >= bit_cast<std::uint32_t>(0x1p16F) ? 0x7c00 + Bits{} : half;
    half = x != x ? 0x7e00 + Bits{} : half;
    narrow(to, half | (bits >> 16 & 0x8000));
  }

  // Sets panel[k * kPanel + n] = rows[n * stride + k], for kPanel rows and the 16 bytes that start each.
  template <class T>
  CPU_OPS_INLINE static void transpose(const T* rows, Index stride, T* panel) {
    constexpr int kSide = 16 / sizeof(T);
    using Line = Lanes<Unsigned<T>, kSide>;
    for (int n = 0; n < kPanel; n += kSide) {
      Line lines[kSide];
      CPU_OPS_UNROLL
      for (int i = 0; i < kSide; ++i) lines[i] = read<Line>(rows + (n + i) * stride);
      if constexpr (kSide == 4) {
        riffle(
            lines, [](Line a, Line b) { return shuffle<0, 4, 1, 5>(a, b); },
            [](Line a, Line b) { return shuffle<2, 6, 3, 7>(a, b); });
      } else {
        riffle(
            lines, [](Line a, Line b) { return shuffle<0, 8, 1, 9, 2, 10, 3, 11>(a, b); },
            [](Line a, Line b) { return shuffle<4, 12, 5, 13, 6, 14, 7, 15>(a, b); });
      }
      CPU_OPS_UNROLL
      for (int k = 0; k < kSide; ++k) write(panel + k * kPanel + n, lines[k]);
    }
  }

 protected:
  // The bfloat16 nearest to each lane, in the lane's low half. The carry alone would turn some NaNs into
  // infinity or zero.
  CPU_OPS_INLINE static Bits round_to_bfloat16(Floats x) {
    const Bits bits = bit_cast<Bits>(x);
    return x != x ? 0x7fc0 + Bits{} : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }

  // A riffle shuffle rotates the bits of an element's index by one, so log2(kSide) of them swap row and
  // column.
  template <class Line, int kSide, class ZipLow, class ZipHigh>
  CPU_OPS_INLINE static void riffle(Line (&lines)[kSide], ZipLow zip_low, ZipHigh zip_high) {
    CPU_OPS_UNROLL
    for (int round = 0; round < __builtin_ctz(kSide); ++round) {
      Line next[kSide];
      CPU_OPS_UNROLL
      for (int i = 0; i < kSide; ++i) {
        const Line a = lines[i / 2];
        const Line b = lines[i / 2 + kSide / 2];
        next[i] = i % 2 == 0 ? zip_low(a, b) : zip_high(a, b);
      }
      CPU_OPS_UNROLL
      for (int i = 0; i < kSide; ++i) lines[i] = next[i];
    }
  }

 private:
  template <class T>
  using Unsigned = std::conditional_t<sizeof(T) == 2, std::uint16_t, std::uint32_t>;

  // The gap between the exponent biases of float32 and float16.
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;

  CPU_OPS_INLINE static Bits widen(const void* from) {
    return __builtin_convertvector(read<Halves>(from), Bits);
  }
  CPU_OPS_INLINE static void narrow(void* to, Bits x) { write(to, __builtin_convertvector(x, Halves)); }
};

// Loads min(count, kLanes) elements, and zeros after them.
template <class V, class T>
CPU_OPS_INLINE typename V::Floats load_some(const T* from, Index count) {
  if (count >= V::kLanes) [[likely]]
    return V::load(from);
  T lanes[V::kLanes] = {};
  copy(lanes, from, count);
  return V::load(lanes);
}

// Stores min(count, kLanes) elements.
template <class V, class T>
CPU_OPS_INLINE void store_some(T* to, typename V::Floats x, Index count) {
  if (count >= V::kLanes) [[likely]]
    return V::store(to, x);
  T lanes[V::kLanes];
  V::store(lanes, x);
  copy(to, lanes, count);
}

// 0, 1, 2, ...
template <class V>
CPU_OPS_INLINE typename V::Ints lane_numbers() {
  static constexpr std::int32_t kNumbers[kPanel] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<typename V::Ints>(kNumbers);
}

}  // namespace
}  // namespace cpu_ops
