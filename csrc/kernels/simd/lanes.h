// The compiler's generic vectors, and moving their lanes about.
#pragma once

#include <type_traits>
#include <utility>

#include "kernels/simd/base.h"

namespace cpu_ops {
namespace {

template <class Lane, int kLanes>
struct GenericVector {
  // GCC ignores this attribute on an alias of a dependent type, and honours it on a typedef.
  typedef Lane Type __attribute__((vector_size(kLanes * sizeof(Lane))));  // NOLINT(modernize-use-using)
};

template <class Lane, int kLanes>
using Lanes = typename GenericVector<Lane, kLanes>::Type;

// 128 bits: what every ISA can shuffle in one cheap instruction, however wide its vectors are.
using Line = Lanes<std::uint32_t, 4>;
inline constexpr int kLineBytes = sizeof(Line);

// Picks lanes of a and b, numbered as if the two were one vector.
template <int... kPicks, class Value>
CPU_OPS_INLINE Value shuffle(Value a, Value b) {
  return __builtin_shufflevector(a, b, kPicks...);
}

template <int kUnit, bool kHigh, class Value, int... kAt>
CPU_OPS_INLINE Value zip(Value a, Value b, std::integer_sequence<int, kAt...> /*units*/) {
  constexpr int kCount = sizeof...(kAt);
  constexpr int kSide = kLineBytes / kUnit;
  using Unit = std::conditional_t<kUnit <= 2, std::conditional_t<kUnit == 1, std::uint8_t, std::uint16_t>,
                                  std::conditional_t<kUnit == 4, std::uint32_t, std::uint64_t>>;
  using Units = Lanes<Unit, kCount>;
  return bit_cast<Value>(
      shuffle<(kAt % 2 * kCount + kAt / kSide * kSide + (kHigh ? kSide / 2 : 0) + kAt % kSide / 2)...>(
          bit_cast<Units>(a), bit_cast<Units>(b)));
}

// Interleaves the low or the high halves of each line of a and b, in units of kUnit bytes.
template <int kUnit, bool kHigh, class Value>
CPU_OPS_INLINE Value zip(Value a, Value b) {
  return zip<kUnit, kHigh>(a, b, std::make_integer_sequence<int, sizeof(Value) / kUnit>());
}

// Interleaves the units of kCount vectors, line by line. For a square, that is its transpose: a riffle shuffle
// rotates the bits of a unit's index by one, so log2(kCount) of them swap row and column.
template <int kUnit, class Value, int kCount>
CPU_OPS_INLINE void riffle(Value (&rows)[kCount]) {
  CPU_OPS_UNROLL
  for (int round = 0; round < __builtin_ctz(kCount); ++round) {
    Value next[kCount];
    CPU_OPS_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      next[2 * i] = zip<kUnit, false>(rows[i], rows[i + kCount / 2]);
      next[2 * i + 1] = zip<kUnit, true>(rows[i], rows[i + kCount / 2]);
    }
    CPU_OPS_UNROLL
    for (int i = 0; i < kCount; ++i) rows[i] = next[i];
  }
}

}  // namespace
}  // namespace cpu_ops
