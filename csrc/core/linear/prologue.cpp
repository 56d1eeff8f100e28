#include "core/linear/prologue.h"

#include <cmath>

#include "core/parallel/tasks.h"

namespace cpu_ops {

RowScales::RowScales(Arena& arena, const LinearLayer& layer, const WeightTraits& traits, Index m) {
  if (layer.fusion.norm_weight) norm = arena.take<float>(m);
  if (traits.quantizes_a) {
    a_scales = arena.take<float>(m);
    a_zero_points = arena.take<std::int32_t>(m);
  }
}

void RowScales::compute(const Context& context, const LinearLayer& layer, Rows<const std::byte> x, Index m) const {
  if (!norm && !a_scales) return;
  constexpr Index kElementsPerWorker = 1 << 16;
  constexpr Index kRowsPerTask = kHardwareLine / sizeof(float);  // So that no two threads write to one cache line.
  const Index k = layer.shape.k;
  const auto sum_squares = context.kernels(layer.shape.dtype).rowwise.sum_squares;

  run_ranged(context, ceil_div(m, kRowsPerTask), workers_for(context, m * k, kElementsPerWorker),
             [&](Index task, Index) {
               for (Index r = task * kRowsPerTask; r < min(m, (task + 1) * kRowsPerTask); ++r) {
                 const std::byte* const row = x.data + r * x.stride * element_bytes(layer.shape.dtype);
                 if (norm) norm[r] = 1 / std::sqrt(sum_squares(row, k) / static_cast<float>(k) + layer.fusion.norm_eps);
                 if (!a_scales) continue;
                 const Scaling scaling = {norm ? norm + r : nullptr, layer.fusion.norm_weight};
                 const RowQuantization quantization = layer.projection.weight->choose_quantization(row, scaling);
                 a_scales[r] = quantization.scale;
                 a_zero_points[r] = quantization.zero_point;
               }
             });
}

RowScales RowScales::skipping(Index rows) const {
  RowScales rest = *this;
  if (norm) rest.norm += rows;
  if (a_scales) {
    rest.a_scales += rows;
    rest.a_zero_points += rows;
  }
  return rest;
}

}  // namespace cpu_ops
