// The fallback for any CPU: 128-bit generic vectors, which the compiler maps to the architecture's baseline
// instructions.
#pragma once

#include "contract/features.h"
#include "kernels/simd/vector.h"

namespace cpu_ops {
namespace {

struct Portable : Vector<Portable, 4> {
  static constexpr Features kNeeds = {};

  // The shapes are sized for the 16 registers of SSE2. 1x32 and 2x16 have 8 accumulators each, which leaves 8 registers
  // for operands, conversions and products. The dequantising 1x16 has 4 accumulators + 4 of codes + 4 of zero points.
  static constexpr int kNrPanels[] = {2, 1};
  static constexpr int kDequantizingNrPanels[] = {1};
  static constexpr int kInt8NrPanels[] = {1, 1};
};

}  // namespace
}  // namespace cpu_ops
