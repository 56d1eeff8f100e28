// The ways to multiply. Each Dot takes 32-bit words of A and of B, which hold kStepK values of K each:
//
//   Element                      the type of packed A
//   word<codes>(chunk, step)     word number `step` of a chunk of B, for a vector of columns
//   factor(codes)                how many times too large that word's values are
//   load_a(from)                 a word of A, broadcast
//   add(sum, a, b)               adds their products to an accumulator
//
// Where a word has two values, those of a quad are its values 0 and 2, and then 1 and 3.
//
// Integer sums are kept as the bits of floats. Where B's words are unsigned (kHasBias), the sums start at
// -bias * sum(a), which pack_a.h works out, so that they end as the exact sum of the signed products.
#pragma once

#include "kernels/formats/quantized/codes.h"

namespace cpu_ops::quantized {
namespace {

template <class Vector, class AElement>
struct DotBase {
  using V = Vector;
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  using Element = AElement;
  static constexpr int kStepK = 4 / sizeof(Element);
  static constexpr bool kIsInteger = std::is_integral_v<Element>;
  static constexpr bool kHasBias = kIsInteger;
  static constexpr bool kSumsInInt16 = false;

  static constexpr float factor(Codes codes) { return kIsInteger ? 1 : float_factor(codes); }
  CPU_OPS_INLINE static Bits load_a(const std::uint32_t* from) { return *from + Bits{}; }
};

// Float activations, with FMA.
template <class V>
struct FloatDot : DotBase<V, float> {
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;

  template <Codes kCodes>
  CPU_OPS_INLINE static Bits word(const Chunk<V>& chunk, int step) {
    return bit_cast<Bits>(load_floats<V, kCodes>(chunk, step));
  }
  CPU_OPS_INLINE static auto load_a(const std::uint32_t* from) {
    return V::load_a(reinterpret_cast<const float*>(from));
  }
  CPU_OPS_INLINE static Floats add(Floats sum, auto a, Bits b) { return V::accumulate(sum, a, bit_cast<Floats>(b)); }
};

// The bfloat16 of -kBias, 1 - kBias and so on.
template <int kBias>
struct BFloat16Table {
  std::uint16_t entries[64] = {};

  consteval BFloat16Table() {
    for (int i = 0; i < 64; ++i) entries[i] = __builtin_bit_cast(std::uint32_t, static_cast<float>(i - kBias)) >> 16;
  }
};

// Bfloat16 activations, on an ISA that multiplies those.
template <class V>
struct BFloat16Dot : DotBase<V, BFloat16> {
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;

  static constexpr bool looks_up(Codes codes) {
    return requires { &V::look_up_halves; } && codes != Codes::kFloat8 && traits_of(codes).bias <= 32;
  }
  static constexpr float factor(Codes codes) { return looks_up(codes) ? 1 : float_factor(codes); }

  template <Codes kCodes>
  CPU_OPS_INLINE static Bits word(const Chunk<V>& chunk, int step) {
    if constexpr (looks_up(kCodes)) {
      static constexpr BFloat16Table<traits_of(kCodes).bias> kTable;
      return V::look_up_halves(kTable.entries, load_quad<V, kCodes, false>(chunk, step / 2) >> 8 * (step % 2));
    } else {
      const int k = step / 2 * kQuadK + step % 2;
      return bit_cast<Bits>(load_floats<V, kCodes>(chunk, k)) >> 16 |
             bit_cast<Bits>(load_floats<V, kCodes>(chunk, k + 2));
    }
  }
  CPU_OPS_INLINE static Floats add(Floats sum, Bits a, Bits b) { return V::accumulate(sum, a, b); }
};

// Int8 activations, on an ISA that has a dot product of four bytes, such as vpdpbusd, sdot or vmsummbm.
template <class V>
struct ByteDot : DotBase<V, std::int8_t> {
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  static constexpr bool kHasBias = !V::kDotsSignedBytes;

  // Such codes need no subtraction. Those of 4 bits are multiplied in the high nibble, so need no sign extended either.
  static constexpr bool stores_signed(Codes codes) {
    return !kHasBias && (codes == Codes::k4Bit || codes == Codes::k8Bit);
  }
  static constexpr float factor(Codes codes) { return stores_signed(codes) && codes == Codes::k4Bit ? 16 : 1; }

  template <Codes kCodes>
  CPU_OPS_INLINE static Bits word(const Chunk<V>& chunk, int step) {
    if constexpr (stores_signed(kCodes)) {
      constexpr int kBits = traits_of(kCodes).low_bits;
      return load_plane<V, kBits, 8 - kBits>(chunk.codes, step);
    } else {
      return load_quad<V, kCodes, !kHasBias>(chunk, step);
    }
  }
  CPU_OPS_INLINE static Floats add(Floats sum, Bits a, Bits b) { return V::dot_bytes(sum, a, b); }
};

// Int8 activations and up to 6 bits, on x86 without VNNI. A column has two int16 sums, one for bytes 0 and 1 of its
// quads and one for bytes 2 and 3. They may wrap round on the way, but the sum of a chunk or less fits.
template <class V>
struct BytePairDot : ByteDot<V> {
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  static constexpr bool kSumsInInt16 = true;

  static constexpr bool fits(const CodeTraits& codes) { return codes.min_group / 2 * codes.bias * 127 <= INT16_MAX; }

  CPU_OPS_INLINE static Floats add(Floats sum, Bits a, Bits b) { return V::dot_byte_pairs(sum, a, b); }
};

// Int16 activations and 12 bits. On x86 without VNNI it takes 8 bits too, with which the byte multiply would saturate.
template <class V>
struct Int16Dot : DotBase<V, std::int16_t> {
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;

  template <Codes kCodes>
  CPU_OPS_INLINE static Bits word(const Chunk<V>& chunk, int step) {
    using Shorts = Lanes<std::uint16_t, 2 * V::kLanes>;
    const int quad = step / 2;
    const auto half_of = [&](Bits bytes) CPU_OPS_INLINE_LAMBDA {
      return bit_cast<Bits>(step % 2 == 0 ? bit_cast<Shorts>(bytes) & 0xff : bit_cast<Shorts>(bytes) >> 8);
    };
    if constexpr (kCodes == Codes::k12Bit) {
      const auto nibbles = read<Bits>(chunk.codes + (8 + quad / 2) * kCacheLine);
      const int shift = step % 2 * 8 + quad % 2 * 4 - 8;
      const Bits high = (shift >= 0 ? nibbles >> shift : nibbles << -shift) & 0x0f000f00;
      return V::order_int16_pairs(half_of(load_plane<V, 8, 0>(chunk.codes, quad)) | high);
    } else {
      return V::order_int16_pairs(half_of(load_quad<V, kCodes, false>(chunk, quad)));
    }
  }
  CPU_OPS_INLINE static Floats add(Floats sum, Bits a, Bits b) { return V::dot_int16(sum, a, b); }
};

// The value of an accumulator whose words came from kCodes. A float Dot leaves their factor to the scale of A.
template <class Dot, int kFactor>
CPU_OPS_INLINE typename Dot::Floats value_of(typename Dot::Floats sum) {
  using V = typename Dot::V;
  if constexpr (Dot::kSumsInInt16) sum = V::sum_int16_pairs(sum);
  if constexpr (Dot::kIsInteger) {
    return V::template from_fixed_point<__builtin_ctz(kFactor)>(bit_cast<typename V::Bits>(sum));
  }
  return sum;
}

// The Dot for activations of type T, which are packed as kType.
template <class Types, class T, AType kType, Codes kCodes>
consteval auto choose_dot() {
  using V = typename Types::Int8;
  if constexpr (kType == AType::kFloat) {
    using ForT = typename Types::template For<T>;
    return std::conditional_t<(ForT::kKMultiple > 1), BFloat16Dot<ForT>, FloatDot<typename Types::Fma>>();
  } else if constexpr (kCodes == Codes::k12Bit) {
    return Int16Dot<V>();
  } else if constexpr (V::kHasByteDot) {
    return ByteDot<V>();
  } else {
    return std::conditional_t<BytePairDot<V>::fits(traits_of(kCodes)), BytePairDot<V>, Int16Dot<V>>();
  }
}

}  // namespace
}  // namespace cpu_ops::quantized
