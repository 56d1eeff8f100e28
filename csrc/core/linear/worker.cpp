#include "core/linear/worker.h"

#include <algorithm>

namespace cpu_ops {
namespace {

Interval panels_covering(Interval columns) { return {columns.begin / kPanel, ceil_div(columns.end, kPanel)}; }

Interval shifted(Interval interval, Index by) { return {interval.begin + by, interval.end + by}; }

}  // namespace

WorkerMemory::WorkerMemory(Arena& arena, const LinearLayer& layer, const Tiling& tiling) {
  const Blocking& blocking = tiling.blocking;
  const Index a_bytes = tiling.traits.a_bytes;
  const Index a_lines = blocking.kc * a_bytes / kCacheLine | 1;  // Odd, which spreads the rows over all cache sets.
  const Index up_scratch = layer.up.weight ? layer.up.weight->scratch_bytes(blocking) : 0;

  state.blocking = &blocking;
  state.c = {arena.take<float>(blocking.mc * blocking.c_stride), blocking.c_stride};
  state.a = {arena.take<std::byte>(blocking.mc * a_lines * kCacheLine + kASlackBytes), a_lines * kCacheLine / a_bytes};
  state.scratch = arena.take<std::byte>(max(layer.projection.weight->scratch_bytes(blocking), up_scratch));
}

LinearWorker::LinearWorker(const Context& context, const LinearLayer& layer, const Tiling& tiling,
                           const LinearBuffers& buffers, const RowScales& scales, std::byte* memory)
    : rowwise_(context.kernels(layer.shape.dtype).rowwise),
      bytes_(element_bytes(layer.shape.dtype)),
      layer_(layer),
      tiling_(tiling),
      buffers_(buffers),
      scales_(scales) {
  Arena arena(memory);
  state_ = WorkerMemory(arena, layer, tiling).state;
}

void LinearWorker::run(Index task, bool is_last) {
  start_task(tiling_.rows_of(task));
  const Blocking& blocking = tiling_.blocking;
  const Index k = layer_.shape.k;
  const bool gated = layer_.fusion.gated;

  // A gated task computes the same columns of both parts. In C, the up part follows the gate part.
  const Projection& gate = layer_.projection;
  const Projection& up = layer_.up.weight ? layer_.up : gate;
  const Interval columns = tiling_.columns_of(task);
  const Interval up_columns = shifted(columns, layer_.up.weight ? 0 : tiling_.n);
  const Interval panels = panels_covering(columns);
  const Index up_in_c = panels.size() * kPanel;

  if (k == 0) std::fill_n(state_.c.data, state_.m * state_.c.stride, 0.0F);
  for (Index begin = 0; begin < k; begin += blocking.kc) {
    const Interval block = {begin, min(k, begin + blocking.kc)};
    enqueue_slices(gate, panels, block, 0);
    if (gated) enqueue_slices(up, panels_covering(up_columns), block, up_in_c);
  }

  // This runs the last slice. Meanwhile it prefetches the first slice of the task to the right, which this worker will
  // most likely take next. That step itself is never executed. Past the end of a range, the slice would be another
  // worker's. With many cores a range has only a few slices, so that would waste much of the bandwidth.
  const Index ahead = is_last ? 0 : blocking.slice_panels;
  const Interval next_panels = {panels.end, min(panels.end + ahead, layer_.shape.panels())};
  enqueue({gate.weight, {shifted(next_panels, gate.first_panel), {0, min(k, blocking.slice_k)}}});

  const auto bias_at = [&](const Projection& of, Index column) {
    return of.bias ? of.bias + column * bytes_ : nullptr;
  };
  rowwise_.apply_epilogue({
      .c = {state_.c.data, state_.c.stride},
      .up = gated ? state_.c.data + up_in_c + up_columns.begin % kPanel : nullptr,
      .row_scales = state_.a_scales,
      .bias = bias_at(gate, columns.begin),
      .up_bias = gated ? bias_at(up, up_columns.begin) : nullptr,
      .activation = layer_.fusion.activation,
      .scale = layer_.fusion.out_scale,
      .residual = part_of(buffers_.residual, columns.begin),
      .out = part_of(buffers_.out, columns.begin),
      .m = state_.m,
      .n = columns.size(),
  });
}

void LinearWorker::start_task(Interval rows) {
  if (rows.begin != rows_.begin) block_in_a_ = -1;
  rows_ = rows;
  pending_.reset();
  const RowScales scales = scales_.skipping(rows.begin);
  state_.m = rows.size();
  state_.a_scales = scales.a_scales;
  state_.a_zero_points = scales.a_zero_points;
}

// Covers `panels` by `block` with slices. K advances fastest, so that a part of C stays in L1 until it is done.
void LinearWorker::enqueue_slices(const Projection& projection, Interval panels, Interval block, Index c_column) {
  const Blocking& blocking = tiling_.blocking;
  const Index band = tiling_.traits.band_panels;
  panels = shifted(panels, projection.first_panel);
  for (Index first = panels.begin, end = 0; first < panels.end; first = end) {
    end = min(panels.end, band > 1 ? round_up(first + 1, band) : first + blocking.slice_panels);
    for (Index k = block.begin; k < block.end; k += blocking.slice_k) {
      const Slice slice = {{first, end}, {k, min(block.end, k + blocking.slice_k)}};
      enqueue({projection.weight, slice, c_column + (first - panels.begin) * kPanel});
    }
  }
}

// Steps run one behind the loops, so that each knows which slice to prefetch.
void LinearWorker::enqueue(const Step& next) {
  if (pending_) {
    const bool prefetches = tiling_.blocking.prefetch && next.slice.panels.size() > 0;
    execute(*pending_, prefetches ? next.weight->memory_of(next.slice) : Prefetch{});
  }
  pending_ = next;
}

void LinearWorker::execute(const Step& step, const Prefetch& next) {
  const Slice& slice = step.slice;
  const Index block_begin = round_down(slice.k.begin, tiling_.blocking.kc);
  if (block_begin != block_in_a_) pack_a(block_begin);
  const Index a_k = slice.k.begin - block_begin;
  step.weight->multiply(state_, slice,
                        {
                            .a = {state_.a.data + a_k * tiling_.traits.a_bytes, state_.a.stride},
                            .a_k = a_k,
                            .c = {state_.c.data + step.c_column, state_.c.stride},
                            .m = state_.m,
                            .panels = slice.panels.size(),
                            .k = slice.k.size(),
                            .accumulate = slice.k.begin > 0,
                            .next = next,
                        });
}

void LinearWorker::pack_a(Index block_begin) {
  const std::byte* const norm_weight = layer_.fusion.norm_weight;
  const Scaling scaling =
      norm_weight ? Scaling{scales_.norm + rows_.begin, norm_weight + block_begin * bytes_} : Scaling{};
  const Index k = min(tiling_.blocking.kc, layer_.shape.k - block_begin);
  layer_.projection.weight->pack_a(state_, part_of(buffers_.x, block_begin), k, scaling);
  block_in_a_ = block_begin;
}

}  // namespace cpu_ops
