// The vector type that kernels are written over.
//
// Vector<lanes> is the whole interface, and a working implementation in the compiler's generic vectors. An
// ISA derives from it and replaces the operations for which it has better instructions. Arithmetic,
// comparisons and `mask ? a : b` are the operators of the generic vectors themselves.
#pragma once

#include <type_traits>
#include <utility>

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

  // sum + a * b, in the inner loop of a tile.
  CPU_OPS_INLINE static Floats accumulate(Floats sum, Floats a, Floats b) { return sum + a * b; }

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

  CPU_OPS_INLINE static Floats load(const Float16* from) { return from_float16(widen(from)); }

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

  // Sets panel[k * kPanel + n] = row(n)[k], for kPanel rows and the 16 bytes that start each.
  template <class Row, class T>
  CPU_OPS_INLINE static void transpose(Row row, T* panel) {
    constexpr int kSide = 16 / sizeof(T);
    CPU_OPS_UNROLL
    for (int n = 0; n < kPanel; n += kSide) {
      Lanes<std::uint32_t, 4> lines[kSide];
      CPU_OPS_UNROLL
      for (int i = 0; i < kSide; ++i) lines[i] = read<Lanes<std::uint32_t, 4>>(row(n + i));
      riffle<sizeof(T)>(lines);
      CPU_OPS_UNROLL
      for (int k = 0; k < kSide; ++k) write(panel + k * kPanel + n, lines[k]);
    }
  }

  // Calls use(k, column) in order of k, where column[n] = rows[n * stride + k], for kLanes rows and the 16 bytes
  // that start each.
  template <class T, class Use>
  CPU_OPS_INLINE static void for_each_column(const T* rows, Index stride, Use use) {
    static_assert(kLanes == 4);
    Bits lines[4];
    CPU_OPS_UNROLL
    for (int i = 0; i < 4; ++i) lines[i] = read<Bits>(rows + i * stride);
    riffle<4>(lines);
    split_lines<T>(lines, use);
  }

 protected:
  // The bfloat16 nearest to each lane, in the lane's low half. The carry alone would turn some NaNs into
  // infinity or zero.
  CPU_OPS_INLINE static Bits round_to_bfloat16(Floats x) {
    const Bits bits = bit_cast<Bits>(x);
    return x != x ? 0x7fc0 + Bits{} : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }

  // Interleaves the low or high halves of each 128 bits of a and b, in units of kUnit bytes. Every ISA has that.
  template <int kUnit, bool kHigh, class Line>
  CPU_OPS_INLINE static Line zip(Line a, Line b) {
    constexpr int kCount = sizeof(Line) / kUnit;
    constexpr int kSide = 16 / kUnit;
    using Units = Lanes<std::conditional_t<kUnit == 2, std::uint16_t, std::uint32_t>, kCount>;
    return [&]<int... kAt>(std::integer_sequence<int, kAt...>) __attribute__((always_inline)) {
      return bit_cast<Line>(
          shuffle<(kAt % 2 * kCount + kAt / kSide * kSide + (kHigh ? kSide / 2 : 0) + kAt % kSide / 2)...>(
              bit_cast<Units>(a), bit_cast<Units>(b)));
    }(std::make_integer_sequence<int, kCount>());
  }

  // Transposes each 128-bit column of `lines`. A riffle shuffle rotates the bits of an element's index by one, so
  // log2(kCount) of them swap row and column.
  template <int kUnit, class Line, int kCount>
  CPU_OPS_INLINE static void riffle(Line (&lines)[kCount]) {
    CPU_OPS_UNROLL
    for (int round = 0; round < __builtin_ctz(kCount); ++round) {
      Line next[kCount];
      CPU_OPS_UNROLL
      for (int i = 0; i < kCount / 2; ++i) {
        next[2 * i] = zip<kUnit, false>(lines[i], lines[i + kCount / 2]);
        next[2 * i + 1] = zip<kUnit, true>(lines[i], lines[i + kCount / 2]);
      }
      CPU_OPS_UNROLL
      for (int i = 0; i < kCount; ++i) lines[i] = next[i];
    }
  }

  // Hands on the columns in transposed lines, where a lane holds one float32 or a pair of 16-bit values.
  template <class T, class Use>
  CPU_OPS_INLINE static void split_lines(const Bits (&lines)[4], Use use) {
    CPU_OPS_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        use(i, bit_cast<Floats>(lines[i]));
      } else if constexpr (std::is_same_v<T, BFloat16>) {
        use(2 * i, bit_cast<Floats>(lines[i] << 16));
        use(2 * i + 1, bit_cast<Floats>(lines[i] & 0xffff0000));
      } else {
        use(2 * i, from_float16(lines[i] & 0xffff));
        use(2 * i + 1, from_float16(lines[i] >> 16));
      }
    }
  }

 private:
  // The gap between the exponent biases of float32 and float16.
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;

  CPU_OPS_INLINE static Floats from_float16(Bits half) {
    const Bits magnitude = half & 0x7fff;
    const Bits normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kRebias + Bits{} : kRebias + Bits{});
    const Floats denormal = __builtin_convertvector(bit_cast<Ints>(magnitude), Floats) * 0x1p-24F;
    return bit_cast<Floats>((magnitude < 0x400 ? bit_cast<Bits>(denormal) : normal) | (half & 0x8000) << 16);
  }

  CPU_OPS_INLINE static Bits widen(const void* from) { return __builtin_convertvector(read<Halves>(from), Bits); }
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
