// The packed format: a float weight stored as the panels of B that contract/gemm.h describes, one after the other.
// GemmKernels::pack_b writes it, and GemmKernels::multiply reads it as it is.
#pragma once

#include "contract/gemm.h"

namespace cpu_ops::packed {

struct Kernels {
  // Copies one column of a panel, which is one row of the original weight, to out[k].
  void (*unpack_column[kDtypes])(const std::byte* panel, Index column, Index k, std::byte* out);
};

}  // namespace cpu_ops::packed
