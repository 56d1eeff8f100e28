// Reading the codes of a panel from their bit planes. contract/formats/grouped.h draws those.
#pragma once

#include "contract/formats/grouped.h"
#include "kernels/simd/vector.h"

namespace cpu_ops::grouped {
namespace {

inline constexpr int kQuadK = 4;

// The bits that a plane of kBits bits has of quad number `quad`, moved to bit kAt of their bytes.
template <class Bits, int kBits, int kAt>
CPU_OPS_INLINE Bits load_plane(const std::byte* plane, int quad) {
  constexpr int kQuadsPerLine = 8 / kBits;
  constexpr std::uint32_t kMask = ((1U << kBits) - 1) * 0x01010101 << kAt;
  const auto line = read<Bits>(plane + quad / kQuadsPerLine * kCacheLine);
  const int shift = quad % kQuadsPerLine * kBits - kAt;
  return (shift >= 0 ? line >> shift : line << -shift) & kMask;
}

// The table of kCodes with kAdded added to each entry, once for every subvector of the widest vector.
template <Codes kCodes, int kAdded>
struct ByteTable {
  std::uint8_t entries[kCacheLine] = {};

  consteval ByteTable() {
    for (int i = 0; i < kCacheLine; ++i) entries[i] = traits_of(kCodes).table[i % kSubvectorBytes] + kAdded;
  }
};

// Loads one quad of a vector of columns, with a value in each byte: signed, or else unsigned with the bias added.
// `chunk` points at the first of those columns in the chunk's first line.
template <class V, Codes kCodes, bool kSigned>
CPU_OPS_INLINE typename V::Bits load_quad(const std::byte* chunk, int quad) {
  using Bits = typename V::Bits;
  using Bytes = Lanes<std::uint8_t, sizeof(Bits)>;
  constexpr CodeTraits kTraits = traits_of(kCodes);
  Bits codes = load_plane<Bits, kTraits.low_bits, 0>(chunk, quad);
  if constexpr (kTraits.high_bits > 0) {
    codes |= load_plane<Bits, kTraits.high_bits, kTraits.low_bits>(chunk + kTraits.low_bits * kCacheLine, quad);
  }
  if constexpr (kTraits.has_table) {
    static constexpr ByteTable<kCodes, kSigned ? 0 : kTraits.bias> kTable;
    return V::look_up(read<Bits>(kTable.entries), codes);
  } else {
    return kSigned ? bit_cast<Bits>(bit_cast<Bytes>(codes) - static_cast<std::uint8_t>(kTraits.bias)) : codes;
  }
}

// Calls use(std::integral_constant<Codes, codes>), which makes a run-time `codes` a constant.
template <int kKind = 0, class Use>
CPU_OPS_INLINE void with_codes(Codes codes, Use use) {
  if constexpr (kKind + 1 < kCodeKinds) {
    if (static_cast<int>(codes) != kKind) return with_codes<kKind + 1>(codes, use);
  }
  use(std::integral_constant<Codes, static_cast<Codes>(kKind)>());
}

}  // namespace
}  // namespace cpu_ops::grouped
