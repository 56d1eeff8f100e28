// Arithmetic on sizes.
//
// These functions are static, so that each ISA's object file gets a copy of its own. Kernels must not call std::min and
// the like: the linker keeps one copy of such a function, which might be the one compiled for AVX-512.
#pragma once

#include "contract/types.h"

namespace cpu_ops {

static constexpr Index min(Index a, Index b) { return a < b ? a : b; }
static constexpr Index max(Index a, Index b) { return a > b ? a : b; }
static constexpr Index clamp(Index x, Index low, Index high) { return min(max(x, low), high); }
static constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
static constexpr Index round_down(Index a, Index b) { return a / b * b; }
static constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

}  // namespace cpu_ops
