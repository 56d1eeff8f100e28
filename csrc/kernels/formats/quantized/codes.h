// Reading the codes of a panel. Integer codes are usually stored in quads: the codes of four consecutive values of K of
// one column, which fill one 32-bit lane. Eight values of K of a panel look like this:
//
//   int8   | column 0: k0 k1 k2 k3 | ... | column 15: k0 k1 k2 k3 | column 0: k4 k5 k6 k7 | ... |      128 bytes
//   int4   | column 0: k0/k4 k1/k5 k2/k6 k3/k7 | ... | column 15 |      64 bytes, each low nibble/high nibble
#pragma once

#include "contract/formats/quantized.h"
#include "kernels/simd/prefetch.h"

namespace cpu_ops::quantized {
namespace {

// Int4 codes run from -8 to 7. In quads they are stored as 0 to 15, so that a mask extracts one with no sign to extend.
inline constexpr int kInt4Offset = 8;

// The bytes that a panel's codes take for each value of K.
template <Code kCode>
inline constexpr Index kBytesPerK = kCode == Code::kInt4 ? kPanel / 2 : kPanel;

// How many values of K of one panel fill one step of the Prefetcher.
template <Code kCode>
inline constexpr Index kCodeKPerPrefetch = Prefetcher::kStepBytes / kBytesPerK<kCode>;

// Loads the quads of a vector of columns, from `column` on, with one code of kBits bits in each byte. `codes` points
// into a panel, at a multiple of 8 values of K. `half` is 0 for the first four of those, and 1 for the other four.
template <class Bits, int kBits>
CPU_OPS_INLINE Bits load_quads(const std::byte* codes, int column, int half) {
  if constexpr (kBits == 8) return read<Bits>(codes + (half * kPanel + column) * 4);
  return read<Bits>(codes + column * 4) >> 4 * half & 0x0f0f0f0f;
}

}  // namespace
}  // namespace cpu_ops::quantized
