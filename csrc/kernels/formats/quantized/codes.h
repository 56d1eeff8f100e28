// Reading the codes of a panel from their bit planes. contract/formats/quantized.h draws those.
#pragma once

#include "contract/formats/quantized.h"
#include "kernels/simd/vector.h"

namespace cpu_ops::quantized {
namespace {

inline constexpr int kQuadK = 4;

// In the decoded factors of Scales::kMultipliers, the rows of the chunks follow those of all the spans.
template <class V>
inline constexpr Index kFirstChunkRow = V::kDecodedK / kBlock;

// From one column's codes to those of the next.
template <Codes kCodes>
inline constexpr int kColumnBytes = kCodes == Codes::kFloat8 ? 1 : kQuadK;

// A vector of columns of a chunk.
template <class V>
struct Chunk {
  const std::byte* codes;           // The first of those columns, in the chunk's first line.
  typename V::Bits high_bits = {};  // Its kHighBits, if the codes share those.
};

// kBits bits of each byte, moved from bit `from` to bit kAt.
template <class V, int kBits, int kAt>
CPU_OPS_INLINE typename V::Bits move_field(typename V::Bits line, int from) {
  using Bits = typename V::Bits;
  using Bytes = Lanes<std::uint8_t, sizeof(Bits)>;
  constexpr std::uint8_t kMask = ((1U << kBits) - 1) << kAt;
  const int shift = from - kAt;
  if constexpr (V::kShiftsBytes) {
    const Bytes moved = shift >= 0 ? bit_cast<Bytes>(line) >> shift : bit_cast<Bytes>(line) << -shift;
    const bool is_alone = (shift >= 0 ? 0xff >> shift : 0xff << -shift & 0xff) == kMask;
    return bit_cast<Bits>(is_alone ? moved : moved & kMask);
  } else {
    return (shift >= 0 ? line >> shift : line << -shift) & kMask * 0x01010101U;
  }
}

// The bits that a plane of kBits bits has of quad number `quad`, moved to bit kAt of their bytes.
template <class V, int kBits, int kAt>
CPU_OPS_INLINE typename V::Bits load_plane(const std::byte* plane, int quad) {
  constexpr int kQuadsPerLine = 8 / kBits;
  const auto line = read<typename V::Bits>(plane + quad / kQuadsPerLine * kCacheLine);
  return move_field<V, kBits, kAt>(line, quad % kQuadsPerLine * kBits);
}

// The table of kCodes with kAdded added to each entry, once for every subvector of the widest vector.
template <Codes kCodes, int kAdded>
struct ByteTable {
  std::uint8_t entries[kCacheLine] = {};

  consteval ByteTable() {
    for (int i = 0; i < kCacheLine; ++i) entries[i] = traits_of(kCodes).table[i % kSubvectorBytes] + kAdded;
  }
};

template <class Bits>
CPU_OPS_INLINE Bits add_bytes(Bits x, Bits y) {
  using Bytes = Lanes<std::uint8_t, sizeof(Bits)>;
  return bit_cast<Bits>(bit_cast<Bytes>(x) + bit_cast<Bytes>(y));
}

template <class Bits>
CPU_OPS_INLINE Bits add_to_bytes(Bits x, int added) {
  return add_bytes(x, static_cast<std::uint8_t>(added) * 0x01010101U + Bits{});
}

// Loads one quad of a vector of columns, with a value in each byte: signed, or else unsigned with the bias added.
template <class V, Codes kCodes, bool kSigned>
CPU_OPS_INLINE typename V::Bits load_quad(const Chunk<V>& chunk, int quad) {
  using Bits = typename V::Bits;
  constexpr CodeTraits kTraits = traits_of(kCodes);
  Bits codes = load_plane<V, kTraits.low_bits, 0>(chunk.codes, quad);
  if constexpr (kTraits.high_bits > 0) {
    codes |= load_plane<V, kTraits.high_bits, kTraits.low_bits>(chunk.codes + kTraits.low_bits * kCacheLine, quad);
  }
  if constexpr (kTraits.shares_high_bit) codes |= move_field<V, 1, kTraits.low_bits>(chunk.high_bits, quad / 2);
  if constexpr (kTraits.has_table) {
    static constexpr ByteTable<kCodes, kSigned ? 0 : kTraits.bias> kTable;
    return V::look_up(read<Bits>(kTable.entries), codes);
  } else {
    return kSigned ? add_to_bytes(codes, -kTraits.bias) : codes;
  }
}

// load_floats() returns values that are this many times too large. An integer is converted from the top byte of its
// lane, which saves the shift that would extend its sign.
static constexpr float float_factor(Codes codes) { return codes == Codes::kFloat8 ? kLoadFactor<Float8E4M3> : 0x1p24F; }

// The values of the 16 codes of a type of 4 bits.
template <Codes kCodes>
struct FloatTable {
  float entries[16] = {};

  consteval FloatTable() {
    constexpr CodeTraits kTraits = traits_of(kCodes);
    for (int i = 0; i < 16; ++i) {
      entries[i] = static_cast<float>(kTraits.has_table ? kTraits.table[i] : i - kTraits.bias) * float_factor(kCodes);
    }
  }
};

// Loads value `k` of a chunk, for a vector of columns. It is exact even in bfloat16.
template <class V, Codes kCodes>
CPU_OPS_INLINE typename V::Floats load_floats(const Chunk<V>& chunk, int k) {
  if constexpr (kCodes == Codes::kFloat8) {
    return V::load_finite(as<Float8E4M3>(chunk.codes) + k * kPanel);
  } else if constexpr (requires { &V::look_up_floats; } && chunk_bytes(kCodes) == 4 * kCacheLine) {
    static constexpr FloatTable<kCodes> kTable;
    const int shift = k % kQuadK * 8 + k / kQuadK % 2 * 4;
    return V::look_up_floats(kTable.entries, read<typename V::Bits>(chunk.codes + k / 8 * kCacheLine) >> shift);
  } else {
    const auto quad = load_quad<V, kCodes, /*kSigned=*/true>(chunk, k / kQuadK);
    return __builtin_convertvector(V::byte_to_top(quad, k % kQuadK), typename V::Floats);
  }
}

}  // namespace
}  // namespace cpu_ops::quantized
