// Chooses the experts with the highest scores. It is the one part of a router that Inductor cannot compile.
#pragma once

#include "core/context.h"

namespace cpu_ops {

// For each row of `scores` [rows, experts], writes the indices of the k highest to `chosen` [rows, k], highest first.
// Of equal scores the lower index comes first, and NaN is the highest. It needs k <= experts, and is for a small k.
void top_k(const Context& context, const float* scores, Index rows, Index experts, Index k, Index* chosen);

}  // namespace cpu_ops
