#include "core/linear_plan.h"

#include <cstdlib>

#include "core/tasks.h"

namespace cpu_ops {
namespace {
Index knob(const char* n, Index d) {
  const char* v = getenv(n);
  return v ? atol(v) : d;
}

constexpr Index kFloatBytes = sizeof(float);

// Waking a worker takes a few microseconds, which is about this many weights at one row.
constexpr Index kWeightsPerWorker = 1 << 15;

// The largest size up to `limit`, give or take `granule`, that cuts `total` into equal parts.
Index even_part(Index total, Index limit, Index granule) {
  return max(granule, round_up(ceil_div(total, max(1, ceil_div(total, limit))), granule));
}

void plan_slices(LinearPlan& plan, const Context& context, const Linear& call) {
  const Kernels& kernels = context.kernels(call.shape.dtype);
  const Index depth = call.shape.depth;
  const bool packed = call.panels.data != nullptr;
  const bool one_pass = plan.task_rows <= kernels.linear.tile_rows;
  const Index staged_depth = context.caches.l2 * knob("A", 4) / 8 / (plan.task_rows * kFloatBytes);

  plan.slice_panels = plan.granule;
  plan.prefetch = true;
  const Index line_bytes = plan.granule * kPanel * kernels.element_bytes;
  plan.slice_depth =
      even_part(depth, min(staged_depth, max(256, context.caches.l1 * knob("S", 4) / 8 / line_bytes)), 32);
  if (!packed) plan.slice_depth = even_part(depth, min(staged_depth, knob("PS", 256)), 32);
  plan.block_depth =
      max(1, min(staged_depth, round_up(depth, plan.slice_depth)) / plan.slice_depth) * plan.slice_depth;

  if (packed && one_pass && plan.granule >= knob("G", 2)) {
    // A wide tile reads several streams, and the hardware's prefetcher does best left alone with them.
    plan.slice_depth = plan.block_depth;
    plan.prefetch = false;
  } else if (!packed && call.plain.column_stride != 1) {
    plan.slice_panels = min(plan.task_panels, round_up(knob("TP", 64), plan.granule));
    plan.slice_depth =
        even_part(depth, clamp(plan.task_rows * knob("TM", 4), knob("TD", 16), knob("TX", 256)), 16);
    plan.block_depth = plan.slice_depth;
  }
}

}  // namespace

LinearPlan plan_linear(const Context& context, const Linear& call) {
  const LinearKernels& kernels = context.kernels(call.shape.dtype).linear;
  LinearPlan plan;
  plan.workers =
      workers_for(context, call.shape.columns * call.shape.depth * ceil_div(call.rows, 4), kWeightsPerWorker);

  const Index panels = ceil_div(call.out_columns(), kPanel);
  const Index row_limit = knob("MC", 132);
  plan.row_tasks = ceil_div(call.rows, row_limit);
  plan.task_rows = ceil_div(call.rows, plan.row_tasks);
  plan.granule = kernels.tile_panels(plan.task_rows);

  const Index granules = ceil_div(panels, plan.granule);
  const bool wide = !call.panels.data && call.plain.column_stride != 1 && call.rows <= 32;
  const Index column_tasks = ceil_div(panels, wide ? knob("TN", 128) : knob("NC", 32));
  plan.column_tasks =
      min(granules, ceil_div(round_up(column_tasks * plan.row_tasks, plan.workers), plan.row_tasks));
  plan.task_panels = ceil_div(granules, plan.column_tasks) * plan.granule;

  plan_slices(plan, context, call);
  return plan;
}

Interval task_rows(const LinearPlan& plan, const Linear& call, Index task) {
  const Index i = task % plan.row_tasks;
  return {call.rows * i / plan.row_tasks, call.rows * (i + 1) / plan.row_tasks};
}

Interval task_columns(const LinearPlan& plan, const Linear& call, Index task) {
  const Index unit = plan.granule * kPanel;
  const Index units = ceil_div(call.out_columns(), unit);
  const auto edge = [&](Index i) { return min(call.out_columns(), units * i / plan.column_tasks * unit); };
  return {edge(task / plan.row_tasks), edge(task / plan.row_tasks + 1)};
}

}  // namespace cpu_ops
