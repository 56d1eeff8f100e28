// The plain format: a float weight [N, K] with any strides, as PyTorch holds it.
//
// Usually each slice of it is packed just before it is multiplied. With very few rows of A that costs more than the
// multiplication, so there are also kernels that read the weight in place.
#pragma once

#include "contract/gemm.h"

namespace cpu_ops::plain {

struct Kernels {
  // Gives the bits of GemmKernels::multiply, but takes B from `weight` and ignores Gemm::b. One stride of the weight
  // must be 1, N whole panels, and K a multiple of kInPlaceKStep. For a row-major weight, M must be at most
  // kMaxTransposingRows. It is null for a dtype whose GEMM has a k_multiple above 1.
  void (*multiply_in_place[kDtypes])(const Gemm&, const Matrix& weight);
};

}  // namespace cpu_ops::plain
