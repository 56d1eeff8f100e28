// The generic vector types of GCC and Clang, and shuffles of them that every ISA has instructions for.
#pragma once

#include <type_traits>
#include <utility>

#include "kernels/simd/base.h"

namespace cpu_ops {
namespace {

template <class Lane, int kLanes>
struct GenericVector {
  // GCC ignores this attribute on a `using` alias of a dependent type, but honours it on a typedef.
  typedef Lane Type __attribute__((vector_size(kLanes * sizeof(Lane))));  // NOLINT(modernize-use-using)
};

// A vector of kLanes elements of type Lane. Operators work on it lane by lane, and `x + Lanes<...>{}` broadcasts x.
template <class Lane, int kLanes>
using Lanes = typename GenericVector<Lane, kLanes>::Type;

// A subvector is an aligned 128-bit part of a vector, which x86 manuals call a 128-bit lane. On every ISA, a shuffle
// that stays inside subvectors is one cheap instruction. One that crosses them costs more.
using Subvector = Lanes<std::uint32_t, 4>;
inline constexpr int kSubvectorBytes = sizeof(Subvector);

// Picks lanes of a and b. They are numbered as if b followed a in one long vector.
template <int... kPicks, class Value>
CPU_OPS_INLINE Value shuffle(Value a, Value b) {
  return __builtin_shufflevector(a, b, kPicks...);
}

// Puts each four 32-bit lanes in the order 0, 2, 1, 3.
template <class Value>
CPU_OPS_INLINE Value swap_middle_lanes(Value x) {
  return [&]<int... kAt>(std::integer_sequence<int, kAt...> /*lanes*/) CPU_OPS_INLINE_LAMBDA {
    return shuffle<(kAt % 4 == 1 ? kAt + 1 : kAt % 4 == 2 ? kAt - 1 : kAt)...>(x, x);
  }(std::make_integer_sequence<int, sizeof x / 4>());
}

// The implementation of the zip() below. kAt runs over the items of the result.
template <int kItemBytes, bool kHigh, class Value, int... kAt>
CPU_OPS_INLINE Value zip(Value a, Value b, std::integer_sequence<int, kAt...> /*items*/) {
  constexpr int kCount = sizeof...(kAt);
  constexpr int kSide = kSubvectorBytes / kItemBytes;
  using Item = std::conditional_t<kItemBytes <= 2, std::conditional_t<kItemBytes == 1, std::uint8_t, std::uint16_t>,
                                  std::conditional_t<kItemBytes == 4, std::uint32_t, std::uint64_t>>;
  using Items = Lanes<Item, kCount>;
  return bit_cast<Value>(
      shuffle<(kAt % 2 * kCount + kAt / kSide * kSide + (kHigh ? kSide / 2 : 0) + kAt % kSide / 2)...>(
          bit_cast<Items>(a), bit_cast<Items>(b)));
}

// Alternates items of kItemBytes from a and b, taken from the low or the high half of each subvector. This is x86's
// punpckl and punpckh, and ARM's zip1 and zip2:
//
//   zip<4, false>(a, b) = a0 b0 a1 b1        zip<4, true>(a, b) = a2 b2 a3 b3
template <int kItemBytes, bool kHigh, class Value>
CPU_OPS_INLINE Value zip(Value a, Value b) {
  return zip<kItemBytes, kHigh>(a, b, std::make_integer_sequence<int, sizeof(Value) / kItemBytes>());
}

// Narrows the items of `a` and then of `b`, each of kItemBytes, to their low halves. This is ARM's uzp1.
template <int kItemBytes>
CPU_OPS_INLINE Subvector low_halves(Subvector a, Subvector b) {
  using Halves =
      Lanes<std::conditional_t<kItemBytes == 4, std::uint16_t, std::uint8_t>, 2 * kSubvectorBytes / kItemBytes>;
  return [&]<int... kAt>(std::integer_sequence<int, kAt...> /*items*/) CPU_OPS_INLINE_LAMBDA {
    return bit_cast<Subvector>(shuffle<2 * kAt...>(bit_cast<Halves>(a), bit_cast<Halves>(b)));
  }(std::make_integer_sequence<int, 2 * kSubvectorBytes / kItemBytes>());
}

// Interleaves kCount vectors in place, each subvector by itself. Read in order, the result has the first item of every
// input, then the second item of every input, and so on. If a subvector holds kCount items, that is a transpose:
//
//   a0 a1 a2 a3        a0 b0 c0 d0
//   b0 b1 b2 b3   ->   a1 b1 c1 d1
//   c0 c1 c2 c3        a2 b2 c2 d2
//   d0 d1 d2 d3        a3 b3 c3 d3
//
// A round of zips is a perfect shuffle, which rotates the bits of each item's position by one. After log2(kCount)
// rounds, the bits that numbered the vectors have become the lowest.
template <int kItemBytes, class Value, int kCount>
CPU_OPS_INLINE void interleave(Value (&rows)[kCount]) {
  CPU_OPS_UNROLL
  for (int round = 0; round < __builtin_ctz(kCount); ++round) {
    Value next[kCount];
    CPU_OPS_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      next[2 * i] = zip<kItemBytes, false>(rows[i], rows[i + kCount / 2]);
      next[2 * i + 1] = zip<kItemBytes, true>(rows[i], rows[i + kCount / 2]);
    }
    CPU_OPS_UNROLL
    for (int i = 0; i < kCount; ++i) rows[i] = next[i];
  }
}

}  // namespace
}  // namespace cpu_ops
