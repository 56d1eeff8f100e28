#include "core/linear_task.h"

#include <algorithm>

namespace cpu_ops {
namespace {

Interval covering(Interval columns) { return {columns.begin / kPanel, ceil_div(columns.end, kPanel)}; }

}  // namespace

LinearTask::LinearTask(Arena& arena, const Context& context, const Linear& call, const LinearPlan& plan,
                       const RowFacts& facts)
    : kernels_(context.kernels(call.shape.dtype).linear),
      bytes_(context.kernels(call.shape.dtype).element_bytes),
      call_(call),
      plan_(plan),
      facts_(facts) {
  // The up half of a gated weight may start inside a panel, and so reach into one more.
  sums_.stride = ((call.gated ? 2 * plan.task_panels + 1 : plan.task_panels) | 1) * kPanel;
  sums_.data = arena.take<float>(plan.task_rows * sums_.stride);
  left_.stride = (plan.block_depth * plan.left_bytes / kCacheLine | 1) * kCacheLine / plan.left_bytes;
  left_.data = arena.take<std::byte>(plan.task_rows * left_.stride * plan.left_bytes);
}

void LinearTask::run(Index task) {
  const Interval rows = task_rows(plan_, call_, task);
  if (rows.begin != rows_.begin) staged_ = -1;
  rows_ = rows;
  pending_.reset();
  const Interval columns = task_columns(plan_, call_, task);
  const Weight& up_weight = call_.up ? *call_.up : call_.weight;
  const Index up_begin = (call_.up ? 0 : call_.out_columns()) + columns.begin;
  const Interval gate = covering(columns);
  const Interval up = covering({up_begin, up_begin + columns.size()});
  const Index depth = call_.shape.depth;

  if (depth == 0) std::fill_n(sums_.data, rows_.size() * sums_.stride, 0.0F);
  for (Index k = 0; k < depth; k += plan_.block_depth) {
    const Interval block = {k, min(depth, k + plan_.block_depth)};
    sweep(call_.weight, gate, block, 0);
    if (call_.gated) sweep(up_weight, up, block, gate.size() * kPanel);
  }
  // This worker most likely goes on with the columns next door.
  const Interval beside = {gate.end, min(gate.end + plan_.slice_panels, ceil_div(call_.shape.columns, kPanel))};
  enqueue({&call_.weight, beside, {0, min(depth, plan_.slice_depth)}});

  const auto bias_at = [&](const Weight& of, Index column) { return of.bias ? of.bias + column * bytes_ : nullptr; };
  kernels_.finish({
      .sums = {sums_.data, sums_.stride},
      .up = call_.gated ? sums_.data + gate.size() * kPanel + up_begin % kPanel : nullptr,
      .row_scales = facts_.input_scales ? facts_.input_scales + rows_.begin : nullptr,
      .bias = bias_at(call_.weight, columns.begin),
      .up_bias = call_.gated ? bias_at(up_weight, up_begin) : nullptr,
      .activation = call_.activation,
      .scale = call_.out_scale,
      .residual = corner(call_.residual, columns.begin),
      .out = corner(call_.out, columns.begin),
      .rows = rows_.size(),
      .columns = columns.size(),
  });
}

void LinearTask::sweep(const Weight& weight, Interval panels, Interval block, Index sums_column) {
  for (Index p = panels.begin, end = 0; p < panels.end; p = end) {
    end = min(panels.end, call_.is_compressed() ? round_up(p + 1, kBandPanels) : p + plan_.slice_panels);
    for (Index k = block.begin; k < block.end; k += plan_.slice_depth) {
      enqueue(
          {&weight, {p, end}, {k, min(block.end, k + plan_.slice_depth)}, sums_column + (p - panels.begin) * kPanel});
    }
  }
}

// A slice is computed once the one after it is known.
void LinearTask::enqueue(const Slice& next) {
  if (pending_) {
    const Slice slice = *pending_;
    const Index block = round_down(slice.depth.begin, plan_.block_depth);
    if (block != staged_) stage({block, min(call_.shape.depth, block + plan_.block_depth)});
    staged_ = block;
    multiply(slice, slice.depth.begin - block, plan_.prefetch && next.panels.size() > 0 ? memory_of(next) : Prefetch{});
  }
  pending_ = next;
}

Scaling LinearTask::norm_from(Index depth) const {
  if (!call_.norm.weight) return {};
  return {facts_.norm_scales + rows_.begin, call_.norm.weight + depth * bytes_};
}

void LinearTask::stage(Interval block) {
  const Rows<const std::byte> x = corner(call_.x, block.begin);
  if (!call_.norm.weight) return kernels_.stage(x, rows_.size(), block.size(), left_);
  kernels_.stage_scaled(x, rows_.size(), block.size(), norm_from(block.begin), left_);
}

}  // namespace cpu_ops
