// RMSNorm and LayerNorm: (x - mean) / sqrt(mean((x - mean)^2) + eps) * weight + bias, along each row.
#pragma once

#include "core/context.h"

namespace cpu_ops {

// A pass over whole rows wakes a worker for each so many elements.
inline constexpr Index kRowElementsPerWorker = 1 << 16;

struct NormLayer {
  const std::byte* weight = nullptr;  // [K], or null if there is no norm.
  float eps = 0;
  bool centers = false;             // LayerNorm does. Otherwise the mean counts as 0, which is RMSNorm.
  const std::byte* bias = nullptr;  // [K], or null.

  [[nodiscard]] RowMoments moments_of(const RowwiseKernels& kernels, const std::byte* row, Index k) const;

  // For the rows that have these moments, from byte `offset` of each on.
  [[nodiscard]] Norm with(const RowMoments* moments, Index offset = 0) const {
    return weight ? Norm{moments, weight + offset, bias ? bias + offset : nullptr} : Norm{};
  }
};

// The norm by itself, for a result that more than linear layers read. `x` and `out` are [m, k].
void normalize(const Context& context, const NormLayer& layer, Dtype dtype, Index m, Index k, Rows<const std::byte> x,
               Rows<std::byte> out);

}  // namespace cpu_ops
