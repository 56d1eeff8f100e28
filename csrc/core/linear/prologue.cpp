#include "core/linear/prologue.h"

#include "core/parallel/tasks.h"

namespace cpu_ops {

RowScales::RowScales(Arena& arena, const LinearLayer& layer, const WeightTraits& traits, Index m) {
  if (layer.fusion.norm.weight) moments = arena.take<RowMoments>(m);
  if (traits.quantizes_a) {
    a_scales = arena.take<float>(m);
    a_zero_points = arena.take<std::int32_t>(m);
  }
}

void RowScales::compute(const Context& context, const LinearLayer& layer, Rows<const std::byte> x, Index m) const {
  if (!moments && !a_scales) return;
  constexpr Index kRowsPerTask = kHardwareLine / sizeof(float);  // So that no two threads write to one cache line.
  const Index k = layer.shape.k;
  const RowwiseKernels& kernels = context.kernels(layer.shape.dtype).rowwise;

  run_ranged(context, ceil_div(m, kRowsPerTask), workers_for(context, m * k, kRowElementsPerWorker),
             [&](Index task, Index) {
               for (Index r = task * kRowsPerTask; r < min(m, (task + 1) * kRowsPerTask); ++r) {
                 const std::byte* const row = x.data + r * x.stride * element_bytes(layer.shape.dtype);
                 if (moments) moments[r] = layer.fusion.norm.moments_of(kernels, row, k);
                 if (!a_scales) continue;
                 const Norm norm = moments ? layer.fusion.norm.with(moments + r) : Norm{};
                 const RowQuantization quantization = layer.projection.weight->choose_quantization(row, norm);
                 a_scales[r] = quantization.scale;
                 a_zero_points[r] = quantization.zero_point;
               }
             });
}

RowScales RowScales::skipping(Index rows) const {
  RowScales rest = *this;
  if (moments) rest.moments += rows;
  if (a_scales) {
    rest.a_scales += rows;
    rest.a_zero_points += rows;
  }
  return rest;
}

}  // namespace cpu_ops
