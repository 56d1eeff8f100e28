#include "core/linear/worker.h"

#include <algorithm>

namespace cpu_ops {
namespace {

Interval panels_covering(Interval columns) { return {columns.begin / kPanel, ceil_div(columns.end, kPanel)}; }

Interval shifted(Interval interval, Index by) { return {interval.begin + by, interval.end + by}; }

// One block of packed A, and the format's scratch memory.
struct BlockOfA {
  BlockOfA(Arena& arena, const LinearLayer& layer, const Tiling& tiling) {
    const Blocking& blocking = tiling.blocking;
    const Index a_bytes = tiling.traits.a_bytes;
    const Index lines = blocking.kc * a_bytes / kCacheLine | 1;  // Odd, which spreads the rows over all cache sets.
    const Index up_scratch = layer.up.weight ? layer.up.weight->scratch_bytes(blocking) : 0;
    a = {arena.take<std::byte>(blocking.mc * lines * kCacheLine + kASlackBytes), lines * kCacheLine / a_bytes};
    scratch = arena.take<std::byte>(max(layer.projection.weight->scratch_bytes(blocking), up_scratch));
  }

  void give_to(TaskState& state) const {
    state.a = a;
    state.scratch = scratch;
  }

  Rows<std::byte> a;
  std::byte* scratch;
};

Index blocks_of_k(const LinearLayer& layer, const Tiling& tiling) {
  return ceil_div(layer.shape.k, tiling.blocking.kc);
}

}  // namespace

WorkerMemory::WorkerMemory(Arena& arena, const LinearLayer& layer, const Tiling& tiling) {
  const Blocking& blocking = tiling.blocking;
  state.blocking = &blocking;
  state.c = {arena.take<float>(blocking.mc * blocking.c_stride), blocking.c_stride};
  BlockOfA(arena, layer, tiling).give_to(state);
}

Prefetch first_read_of(const LinearLayer& layer, const Tiling& tiling, Index task) {
  Interval panels = panels_covering(tiling.columns_of(task));
  panels.end = min(panels.end, panels.begin + tiling.blocking.slice_panels);
  const Interval k = {0, min(layer.shape.k, tiling.blocking.slice_k)};
  return layer.projection.weight->memory_of({shifted(panels, layer.projection.first_panel), k});
}

LinearWorker::LinearWorker(const Context& context, const LinearLayer& layer, const Tiling& tiling,
                           const LinearBuffers& buffers, const RowScales& scales, std::byte* memory,
                           std::byte* shared_a)
    : rowwise_(context.kernels(layer.shape.dtype).rowwise),
      bytes_(element_bytes(layer.shape.dtype)),
      layer_(layer),
      tiling_(tiling),
      buffers_(buffers),
      scales_(scales),
      shared_a_(shared_a) {
  Arena arena(memory);
  state_ = WorkerMemory(arena, layer, tiling).state;
}

Index LinearWorker::shared_a_bytes(const LinearLayer& layer, const Tiling& tiling) {
  return tiling.row_tasks * blocks_of_k(layer, tiling) * bytes_of<BlockOfA>(layer, tiling);
}

// Each block is cut into enough parts to give every worker one.
void LinearWorker::pack_shared_a(Part own) {
  const Index k_blocks = blocks_of_k(layer_, tiling_);
  const Index parts = ceil_div(own.count, tiling_.row_tasks * k_blocks);
  const auto first_job_of = [&](Index worker) { return tiling_.row_tasks * k_blocks * parts * worker / own.count; };
  for (Index job = first_job_of(own.index); job < first_job_of(own.index + 1); ++job) {
    const Index block_begin = job / parts % k_blocks * tiling_.blocking.kc;
    start_rows(job / parts / k_blocks);
    point_at_shared_a(block_begin);
    state_.rows_to_pack = {job % parts, parts};
    pack_a(block_begin);
  }
}

void LinearWorker::run(Index task, FunctionRef<Prefetch()> next_read) {
  start_rows(tiling_.row_task_of(task));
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
  if (pending_) execute(*pending_, blocking.prefetch ? next_read() : Prefetch{});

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

void LinearWorker::start_rows(Index row_task) {
  if (row_task != row_task_) block_in_a_ = -1;
  row_task_ = row_task;
  rows_ = tiling_.rows_of_row_task(row_task);
  pending_.reset();
  const RowScales scales = scales_.skipping(rows_.begin);
  state_.m = rows_.size();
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
  if (pending_) execute(*pending_, tiling_.blocking.prefetch ? next.weight->memory_of(next.slice) : Prefetch{});
  pending_ = next;
}

void LinearWorker::execute(const Step& step, const Prefetch& next) {
  const Slice& slice = step.slice;
  const Index block_begin = round_down(slice.k.begin, tiling_.blocking.kc);
  if (block_begin != block_in_a_) shared_a_ ? point_at_shared_a(block_begin) : pack_a(block_begin);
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
  const Norm norm = layer_.fusion.norm.with(scales_.skipping(rows_.begin).moments, block_begin * bytes_);
  const Index k = min(tiling_.blocking.kc, layer_.shape.k - block_begin);
  layer_.projection.weight->pack_a(state_, part_of(buffers_.x, block_begin), k, norm);
  block_in_a_ = block_begin;
}

void LinearWorker::point_at_shared_a(Index block_begin) {
  const Index block = row_task_ * blocks_of_k(layer_, tiling_) + block_begin / tiling_.blocking.kc;
  Arena arena(shared_a_ + block * bytes_of<BlockOfA>(layer_, tiling_));
  BlockOfA(arena, layer_, tiling_).give_to(state_);
  block_in_a_ = block_begin;
}

}  // namespace cpu_ops
