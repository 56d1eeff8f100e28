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
  // for operands, conversions and products.
  static constexpr int kNrPanels[] = {2, 1};
};

}  // namespace
}  // namespace cpu_ops
