#include "core/linear/norm.h"

#include <cmath>

#include "core/parallel/tasks.h"

namespace cpu_ops {

// The second pass finds the row in L1. One pass, as mean(x^2) - mean(x)^2, would cancel where the mean is large.
RowMoments NormLayer::moments_of(const RowwiseKernels& kernels, const std::byte* row, Index k) const {
  const auto count = static_cast<float>(k);
  const float mean = centers ? kernels.sum(row, k) / count : 0;
  return {mean, 1 / std::sqrt(kernels.sum_squares(row, k, mean) / count + eps)};
}

void normalize(const Context& context, const NormLayer& layer, Dtype dtype, Index m, Index k, Rows<const std::byte> x,
               Rows<std::byte> out) {
  constexpr Index kRowsPerTask = 16;
  const RowwiseKernels& kernels = context.kernels(dtype).rowwise;
  const Index bytes = element_bytes(dtype);
  run_ranged(context, ceil_div(m, kRowsPerTask), workers_for(context, m * k, kRowElementsPerWorker),
             [&](Index task, Index) {
               for (Index r = task * kRowsPerTask; r < min(m, (task + 1) * kRowsPerTask); ++r) {
                 const std::byte* const row = x.data + r * x.stride * bytes;
                 const RowMoments moments = layer.moments_of(kernels, row, k);
                 kernels.normalize(row, k, layer.with(&moments), out.data + r * out.stride * bytes);
               }
             });
}

}  // namespace cpu_ops
