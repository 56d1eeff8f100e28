// 128-bit generic vectors, which the compiler maps to whatever the architecture's baseline has.
#pragma once

#include "contract/features.h"
#include "kernels/simd/vector.h"

namespace cpu_ops {
namespace {

struct Portable : Vector<Portable, 4> {
  static constexpr Features kNeeds = {};

  // Sized for the 16 registers of SSE2: 2 rows x 4 vectors = 8 sums, with room left to convert and multiply.
  static constexpr int kTilePanels[] = {2, 1};
  static constexpr int kDecodingPanels[] = {1};
  static constexpr int kIntegerPanels[] = {1, 1};
};

}  // namespace
}  // namespace cpu_ops
