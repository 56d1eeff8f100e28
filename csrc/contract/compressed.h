// Panels of bfloat16 in 12 bits an element, without loss.
//
// An element's high byte is its sign and most of its exponent, and nearly all of a trained weight's are among 16
// values. So a panel is cut into units, each the low bytes of its elements and then 4-bit indices into a table of high
// bytes. The few elements that miss the table are listed apart, and the core puts them right.
//
// With vectors of W bytes, W low bytes lie in the order from which two interleaves of lines give back W elements.
// Their indices are the low nibbles of W bytes, whose high nibbles serve the next W elements.
#pragma once

#include "contract/linear.h"

namespace cpu_ops {

inline constexpr Index kUnitDepth = 8;
inline constexpr Index kUnitElements = kUnitDepth * kPanel;
inline constexpr Index kUnitBytes = kUnitElements * 3 / 2;
inline constexpr int kTableSize = 16;

// Strides count bytes, and step from one panel to the next.
struct Expansion {
  const std::uint8_t* table = nullptr;
  Rows<const std::byte> from;
  Rows<std::byte> to;
  Index panels = 0;
  Index units = 0;
  Prefetch next;
};

struct CompressedKernels {
  Index vector_bytes;
  void (*expand)(const Expansion&);
};

}  // namespace cpu_ops
