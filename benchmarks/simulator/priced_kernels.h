// Kernels that spend simulated time in place of computing.
//
// The first call of each size is timed on the real kernel, with its operands in the cache. Later ones cost that price.
#pragma once

#include "contract/isa.h"

namespace simulator {

inline constexpr cpu_ops::Dtype kDtype = cpu_ops::Dtype::kBFloat16;

// A copy of `real`, in which the kernels that a decode step calls for kDtype are priced.
cpu_ops::Isa with_priced_kernels(const cpu_ops::Isa& real);

}  // namespace simulator
