// Panels of bfloat16 in 12 bits an element, without loss.
//
// An element's high byte is its sign and most of its exponent, and nearly all of a trained weight's are among 16
// values. So a panel is cut into units, each the low bytes of its elements and then 4-bit indices into a table of high
// bytes. The few elements that miss the table are listed apart, and put right after their unit is expanded.
//
// A band is as many panels as the widest tile, and holds their units in turn: [depth / kUnitDepth][kBandPanels]. So a
// weight is one run of memory to any tile. Four short ones, which end with their panels, are a fifth slower on Zen 4.
//
// With vectors of W bytes, W low bytes lie in the order from which two interleaves of lines give back W elements.
// Their indices are the low nibbles of W bytes, whose high nibbles serve the next W elements.
#pragma once

#include "contract/linear.h"

namespace cpu_ops {

inline constexpr Index kUnitDepth = 8;
inline constexpr Index kUnitElements = kUnitDepth * kPanel;
inline constexpr Index kUnitBytes = kUnitElements * 3 / 2;
inline constexpr Index kBandPanels = 4;
inline constexpr int kTableSize = 16;

// An element's place in its band, above its high byte.
using Miss = std::uint32_t;

// Some panels of one band, from a unit on.
struct CompressedSlice {
  const std::uint8_t* table = nullptr;
  const std::byte* band = nullptr;
  Index first_panel = 0;
  Index first_unit = 0;
  const Miss* misses = nullptr;  // The band's from that unit on, in rising order.
  const Miss* misses_end = nullptr;
};

struct CompressedKernels {
  Index vector_bytes;

  // Fills so many units of a plain panel from the slice's first.
  void (*expand)(const CompressedSlice&, Index units, std::byte* panel);

  // LinearKernels::multiply on a slice. `room` is the product's `right`, with whole units, and may be overwritten.
  void (*multiply)(const Product&, const CompressedSlice&, std::byte* room);
};

}  // namespace cpu_ops
