// The pass over whole rows of x that comes before a GEMM, for a norm and for int8 activations. A task cannot do this
// itself, since it may see only a part of K at a time.
#pragma once

#include "core/linear/layer.h"
#include "core/parallel/arena.h"

namespace cpu_ops {

// Each array has an entry for each row of x, or is null if the layer does not need it.
struct RowScales {
  RowScales(Arena& arena, const LinearLayer& layer, const WeightTraits& traits, Index m);

  // Fills the arrays, in a parallel region of its own. It does nothing if the layer needs none of them.
  void compute(const Context& context, const LinearLayer& layer, Rows<const std::byte> x, Index m) const;

  // The same arrays, without their first `rows` rows.
  [[nodiscard]] RowScales skipping(Index rows) const;

  RowMoments* moments = nullptr;
  float* a_scales = nullptr;
  std::int32_t* a_zero_points = nullptr;
};

}  // namespace cpu_ops
