// The ways to multiply a group. Each Dot takes 32-bit words of A and of B, which hold kStepK values of K each:
//
//   Element                    the type of packed A
//   kSignedQuads               whether word() takes signed values, or unsigned ones with the bias added
//   word<bias>(quad, i)        word number i of a quad of B
//   load_a(from)               a word of A, broadcast
//   add(sum, a, b)             adds their products to an accumulator
//   to_floats(sum)             an accumulator's value
//
// Integer sums are kept as the bits of floats. With unsigned values of B they start at -bias * sum(a), which pack_a.h
// works out, so that they end as the exact sum of the signed products.
#pragma once

#include "kernels/formats/grouped/codes.h"

namespace cpu_ops::grouped {
namespace {

// The values of the 16 codes of a type of 4 bits, times 2^24.
template <Codes kCodes>
struct FloatTable {
  float entries[16] = {};

  consteval FloatTable() {
    constexpr CodeTraits kTraits = traits_of(kCodes);
    for (int i = 0; i < 16; ++i) {
      entries[i] = static_cast<float>(kTraits.has_table ? kTraits.table[i] : i - kTraits.bias) * 0x1p24F;
    }
  }
};

template <class V>
concept LooksUpFloats = requires { &V::look_up_floats; };

// Float activations, with FMA.
template <class Vector>
struct FloatDot {
  using V = Vector;
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  using Element = float;
  static constexpr int kStepK = 1;
  static constexpr bool kSignedQuads = true;

  // A value is converted from the top byte of its lane. That saves the shift that would extend its sign, but leaves
  // the sums 2^24 times too large. The scale of A undoes it.
  static constexpr float kAScale = 0x1p-24F;

  template <int kBias>
  CPU_OPS_INLINE static Bits word(Bits quad, int i) {
    return bit_cast<Bits>(__builtin_convertvector(V::byte_to_top(quad, i), Floats));
  }

  // Where a register holds all 16 values, a shift and a look-up give the word for value `k` of a chunk.
  template <Codes kCodes>
    requires(LooksUpFloats<V> && chunk_bytes(kCodes) == 4 * kCacheLine)
  CPU_OPS_INLINE static Bits word_of_nibbles(const std::byte* chunk, int k) {
    static constexpr FloatTable<kCodes> kTable;
    const int shift = k % kQuadK * 8 + k / kQuadK % 2 * 4;
    return bit_cast<Bits>(V::look_up_floats(kTable.entries, read<Bits>(chunk + k / 8 * kCacheLine) >> shift));
  }

  CPU_OPS_INLINE static auto load_a(const float* from) { return V::load_a(from); }
  CPU_OPS_INLINE static Floats add(Floats sum, auto a, Bits b) { return V::accumulate(sum, a, bit_cast<Floats>(b)); }
  CPU_OPS_INLINE static Floats to_floats(Floats sum) { return sum; }
};

// The bfloat16 of -kBias, 1 - kBias and so on.
template <int kBias>
struct BFloat16Table {
  std::uint16_t entries[64] = {};

  consteval BFloat16Table() {
    for (int i = 0; i < 64; ++i) entries[i] = __builtin_bit_cast(std::uint32_t, static_cast<float>(i - kBias)) >> 16;
  }
};

// Bfloat16 activations, on an ISA that multiplies pairs of those. Every value of B is exact in bfloat16. A quad's words
// are its bytes 0 and 2, and then 1 and 3.
template <class Vector>
struct PairDot {
  using V = Vector;
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  using Element = BFloat16;
  static constexpr int kStepK = 2;
  static constexpr bool kSignedQuads = false;
  static constexpr float kAScale = 1;

  template <int kBias>
  CPU_OPS_INLINE static Bits word(Bits quad, int i) {
    if constexpr (kBias <= 32) {
      static constexpr BFloat16Table<kBias> kTable;
      return V::look_up_halves(kTable.entries, quad >> 8 * i);
    } else {
      const auto value = [&](int byte) CPU_OPS_INLINE_LAMBDA {
        return bit_cast<Bits>(__builtin_convertvector(bit_cast<typename V::Ints>(quad >> 8 * byte & 0xff), Floats) -
                              kBias);
      };
      return value(i) >> 16 | value(i + 2);
    }
  }
  CPU_OPS_INLINE static Bits load_a(const BFloat16* from) { return V::load_a(from); }
  CPU_OPS_INLINE static Floats add(Floats sum, Bits a, Bits b) { return V::accumulate(sum, a, b); }
  CPU_OPS_INLINE static Floats to_floats(Floats sum) { return sum; }
};

// Int8 activations, on an ISA that has a dot product of four bytes, such as vpdpbusd, sdot or vmsummbm.
template <class Vector>
struct ByteDot {
  using V = Vector;
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  using Element = std::int8_t;
  static constexpr int kStepK = 4;
  static constexpr bool kSignedQuads = V::kInt8Offset == 0;
  static constexpr bool kSumsInInt16 = false;

  template <int kBias>
  CPU_OPS_INLINE static Bits word(Bits quad, int /*i*/) {
    return quad;
  }
  CPU_OPS_INLINE static Bits load_a(const void* from) { return V::load_a_word(from); }
  CPU_OPS_INLINE static Floats add(Floats sum, Bits a, Bits b) { return V::template dot_bytes<8>(sum, a, b); }
  CPU_OPS_INLINE static Floats to_floats(Floats sum) { return V::template from_fixed_point<0>(bit_cast<Bits>(sum)); }
};

// Int8 activations and up to 6 bits, on x86 without VNNI. A column has two int16 sums, one for bytes 0 and 1 of its
// quads and one for bytes 2 and 3. They may wrap round on the way, but a whole group's sum fits.
template <class V>
struct BytePairDot : ByteDot<V> {
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  static constexpr bool kSumsInInt16 = true;

  static constexpr bool fits(const CodeTraits& codes) { return codes.group / 2 * codes.bias * 127 <= INT16_MAX; }

  CPU_OPS_INLINE static Floats add(Floats sum, Bits a, Bits b) { return V::dot_byte_pairs(sum, a, b); }
  CPU_OPS_INLINE static Floats to_floats(Floats sum) { return ByteDot<V>::to_floats(V::sum_int16_pairs(sum)); }
};

// Int8 activations and 8 bits, on x86 without VNNI. Its byte multiply would saturate, so both sides are widened to
// int16. A quad's words are its bytes 0 and 2, and then 1 and 3.
template <class V>
struct Int16Dot : ByteDot<V> {
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  using Element = std::int16_t;
  static constexpr int kStepK = 2;

  template <int kBias>
  CPU_OPS_INLINE static Bits word(Bits quad, int i) {
    const auto shorts = bit_cast<Lanes<std::uint16_t, 2 * V::kLanes>>(quad);
    return bit_cast<Bits>(i == 0 ? shorts & 0xff : shorts >> 8);
  }
  CPU_OPS_INLINE static Floats add(Floats sum, Bits a, Bits b) { return V::dot_int16(sum, a, b); }
};

template <class Dot>
inline constexpr bool kIsInteger = std::is_integral_v<typename Dot::Element>;

// Whether the microkernel keeps C in registers, and its MR.
template <class Dot>
inline constexpr bool kHoldsTotals = kIsInteger<Dot> && Dot::V::kGroupedMrBesideC > 0;

template <class Dot>
inline constexpr int kMostRows = kHoldsTotals<Dot> ? Dot::V::kGroupedMrBesideC : Dot::V::kGroupedMr;

template <class V>
concept LooksUpHalves = requires { &V::look_up_halves; };

// The Dot for float activations of type T.
template <class Types, class T, class V = typename Types::template For<T>>
using FloatDotOf = std::conditional_t<LooksUpHalves<V>, PairDot<V>, FloatDot<typename Types::Fma>>;

// The Dot for int8 activations.
template <class Types, Codes kCodes, class V = typename Types::Int8>
using Int8DotOf =
    std::conditional_t<V::kHasByteDot, ByteDot<V>,
                       std::conditional_t<BytePairDot<V>::fits(traits_of(kCodes)), BytePairDot<V>, Int16Dot<V>>>;

}  // namespace
}  // namespace cpu_ops::grouped
