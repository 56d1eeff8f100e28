// The compressed format: packed bfloat16 in 12 bits an element, without loss.
//
// The high byte of a bfloat16 is its sign and 7 of its 8 exponent bits. In a trained weight, nearly all high bytes are
// among 16 values. So an element is stored as its low byte, and a 4-bit index into a table of those 16. An element
// whose high byte is not in the table is an outlier. Outliers are listed separately, and patched in after
// decompression.
//
// A unit is kUnitK values of K of one panel, which is 128 elements:
//
//   | 128 low bytes | 64 bytes of indices |
//
// The order inside a unit suits the ISA's vector width of W bytes. Each run of W low bytes is ordered so that
// interleaving it with its high bytes, within each 128-bit lane, gives the elements in panel order. Its indices are the
// low nibbles of W index bytes, and the high nibbles of those bytes belong to the next run.
//
// A band is kBandPanels neighbouring panels, as many as the widest microkernel reads. Their units are interleaved,
// [K / kUnitK][kBandPanels], so that every microkernel reads one sequential stream. With a separate short stream for
// each panel, Zen 4 is a fifth slower.
#pragma once

#include "contract/gemm.h"

namespace cpu_ops::compressed {

inline constexpr Index kUnitK = 8;
inline constexpr Index kUnitElements = kUnitK * kPanel;
inline constexpr Index kUnitBytes = kUnitElements * 3 / 2;
inline constexpr Index kBandPanels = 4;
inline constexpr int kTableSize = 16;

// Bits 8 to 31 are the element's index in its band, and bits 0 to 7 its high byte.
using Outlier = std::uint32_t;

// A place in a band: where a kernel starts to read.
struct Cursor {
  const std::uint8_t* table = nullptr;
  const std::byte* band = nullptr;
  Index first_panel = 0;              // Within the band.
  Index first_unit = 0;               // Along K.
  const Outlier* outliers = nullptr;  // The band's outliers from that unit on, in rising order.
  const Outlier* outliers_end = nullptr;
};

struct Kernels {
  Index vector_bytes;  // W.

  // Decompresses `units` units of the cursor's first panel into an ordinary packed panel.
  void (*decompress)(const Cursor&, Index units, std::byte* panel);

  // Gives the bits of GemmKernels::multiply, but takes B from the cursor. All panels must lie in the cursor's band.
  // Gemm::b must point to `scratch`, where the kernel keeps what it has decompressed, with room for whole units.
  void (*multiply)(const Gemm&, const Cursor&, std::byte* scratch);
};

}  // namespace cpu_ops::compressed
