// The plain format: a float weight [N, K] with any strides, as PyTorch holds it.
//
// Usually each slice of it is packed just before it is multiplied. With very few rows of A that costs more than the
// multiplication, so there are also kernels that read the weight in place.
#pragma once

#include "contract/gemm.h"

namespace cpu_ops::plain {

struct InPlaceKernel {
  // Gives the bits of GemmKernels::multiply, but takes B from `weight` and ignores Gemm::b. One stride of the weight
  // must be 1, N whole panels, and K a multiple of kInPlaceKStep. It is null where the ISA needs B to be packed.
  void (*multiply)(const Gemm&, const Matrix& weight) = nullptr;

  // The largest M for a row-major weight. That one is transposed in registers, which beats packing only for few rows.
  Index max_transposing_rows = 0;
};

struct Kernels {
  InPlaceKernel in_place[kDtypes];
};

}  // namespace cpu_ops::plain
