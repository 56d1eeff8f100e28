// The two places from which a microkernel can read the words of B. Both have these members:
//
//   kStrideK             the values of K that advance() moves past
//   kPrefetchSteps       how often a microkernel should step its Prefetcher meanwhile
//   kFactor              how many times too large integer words are
//   word(step, v)        the word of vector `v` for K step number `step`
//   from_column(n)       the same B, from column `n` of its first panel on
#pragma once

#include "kernels/formats/quantized/dots.h"
#include "kernels/simd/prefetch.h"

namespace cpu_ops::quantized {
namespace {

// B as it is stored. Its codes are unpacked in registers, each time they are read.
template <class Dot, Codes kCodes, int kPanels>
struct StoredB {
  using V = typename Dot::V;
  using Bits = typename V::Bits;
  static constexpr int kColumns = kPanels * kPanel;
  static constexpr int kFactor = Dot::kIsInteger ? Dot::factor(kCodes) : 1;
  static constexpr bool kHasMultipliers = has_multipliers(kCodes);
  static constexpr bool kSharesHighBit = traits_of(kCodes).shares_high_bit;
  static constexpr int kFactorRows = kHasMultipliers ? 1 : kSharesHighBit ? 2 : 0;  // For each chunk.

  // The shifts that extract codes must be constants, so a loop covers whole lines. Floats have so many steps that it
  // covers no more than that, where there is only one plane.
  static constexpr int kStrideK =
      !Dot::kIsInteger && traits_of(kCodes).high_bits == 0 && traits_of(kCodes).low_bits >= 4 ? 8 : kChunk;
  static constexpr Index kStrideBytes = chunk_bytes(kCodes) * kStrideK / kChunk;

  // Enough for the codes and their share of the records.
  static constexpr int kPrefetchSteps =
      ceil_div(kPanels * (kStrideBytes + kCacheLine * kStrideK / kChunk), Prefetcher::kStepBytes);

  const std::byte* codes[kPanels];
  const float* factors;  // The chunk's row of them, for codes that need its multipliers or its high bits.

  // The compiler loads a quad only once for all its words. With kPairsQuads, each two steps are zipped: see CodeOrder.
  template <bool kPairsQuads = false>
  [[nodiscard]] CPU_OPS_INLINE Bits word(int step, int v) const {
    constexpr int kPerPanel = kPanel / V::kLanes;
    Chunk<V> chunk = {codes[v / kPerPanel] + v % kPerPanel * V::kLanes * kColumnBytes<kCodes>};
    [[maybe_unused]] const auto factor = [&](FactorKind kind) CPU_OPS_INLINE_LAMBDA {
      const auto x = read<Bits>(factors + kind * kColumns + v * V::kLanes);
      return !kPairsQuads || !Dot::kIsInteger ? x : step % 2 == 0 ? zip<4, false>(x, x) : zip<4, true>(x, x);
    };
    if constexpr (kSharesHighBit) chunk.high_bits = factor(kHighBits);
    if constexpr (kHasMultipliers) {
      // No product exceeds a byte, so one multiply of 16 bits does two of them.
      using Shorts = Lanes<std::uint16_t, 2 * V::kLanes>;
      const auto products =
          bit_cast<Shorts>(load_quad<V, kCodes, false>(chunk, step)) * bit_cast<Shorts>(factor(kScale));
      return add_bytes(bit_cast<Bits>(products), factor(kOffset));
    } else if constexpr (kPairsQuads && !Dot::kIsInteger) {
      const Bits first = Dot::template word<kCodes>(chunk, step & ~1);
      const Bits second = Dot::template word<kCodes>(chunk, step | 1);
      return step % 2 == 0 ? zip<4, false>(first, second) : zip<4, true>(first, second);
    } else {
      return Dot::template word<kCodes>(chunk, step);
    }
  }

  CPU_OPS_INLINE void advance(Index strides = 1) {
    CPU_OPS_UNROLL
    for (const std::byte*& chunk : codes) chunk += strides * kStrideBytes;
    factors += strides * kFactorRows * kFactorKinds * kColumns;
  }

  [[nodiscard]] CPU_OPS_INLINE StoredB from_column(int n) const {
    StoredB rest = *this;
    rest.codes[0] += n * kColumnBytes<kCodes>;
    if constexpr (kFactorRows > 0) rest.factors += n;
    return rest;
  }
};

// B in a buffer of unpacked words, as [K step][kColumns].
template <class Dot, int kPanels, int kStride>
struct UnpackedB {
  using V = typename Dot::V;
  static constexpr int kColumns = kPanels * kPanel;
  static constexpr int kFactor = 1;
  static constexpr bool kHasMultipliers = false;
  static constexpr int kStrideK = kStride;

  // Half of what 4 bits need. Unpacking does the rest.
  static constexpr int kPrefetchSteps = ceil_div(kPanels * kStrideK, kChunk);

  const std::uint32_t* words;

  template <bool kPairsQuads = false>
  [[nodiscard]] CPU_OPS_INLINE typename V::Bits word(int step, int v) const {
    return read<typename V::Bits>(words + step * kColumns + v * V::kLanes);
  }

  CPU_OPS_INLINE void advance() { words += kStrideK / Dot::kStepK * kColumns; }
  [[nodiscard]] CPU_OPS_INLINE UnpackedB from_column(int n) const { return {words + n}; }
};

}  // namespace
}  // namespace cpu_ops::quantized
