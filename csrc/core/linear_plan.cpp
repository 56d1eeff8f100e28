#include "core/linear_plan.h"

#include <algorithm>

#include "core/tasks.h"

namespace cpu_ops {
namespace {

// Waking a worker takes a few microseconds, which is about this many weights at up to four rows.
constexpr Index kWeightsPerWorker = 1 << 15;

// A task converts its rows of x once for all its columns, and reads its weights once for all its rows.
// At these sizes each costs about 1% of the arithmetic, and the sums still fit L2 beside the rows of x.
constexpr Index kTaskRows = 96;
constexpr Index kTaskPanels = 32;

// Up to this many rows, a transposed weight is read in place.
constexpr Index kStripRows = 16;

// For that, since it wants long runs, and for int8 inputs, whose rounding costs more and whose arithmetic less.
constexpr Index kWidePanels = 64;

// The size of equal parts of `total`, if each is at most `limit` before it is rounded up to a multiple.
Index even_part(Index total, Index limit, Index multiple) {
  return round_up(max(1, ceil_div(total, max(1, ceil_div(total, limit)))), multiple);
}

bool reads_strips(const Context& context, const Linear& call) {
  return context.kernels(call.shape.dtype).linear.multiply_plain && !call.weight.panels.data &&
         call.weight.plain.column_stride != 1 && call.weight.plain.row_stride == 1 && call.rows <= kStripRows;
}

void plan_tasks(LinearPlan& plan, const Context& context, const Linear& call) {
  const Index work = call.shape.columns * call.shape.depth * ceil_div(call.rows, 4);
  plan.workers = workers_for(context, work, kWeightsPerWorker);
  plan.row_tasks = ceil_div(call.rows, kTaskRows);
  plan.task_rows = ceil_div(call.rows, plan.row_tasks);
  const auto take_tiles = [&](const auto& kernels) {
    plan.granule = kernels.tile_panels(plan.task_rows);
    plan.left_bytes = kernels.left_bytes;
  };
  const std::optional<QuantizedWeight>& quantized = call.weight.quantized;
  quantized ? take_tiles(kernels_for(context, quantized->scheme, call.shape.dtype))
            : take_tiles(context.kernels(call.shape.dtype).linear);

  // As many tasks as give every worker the same number.
  const Index panels = ceil_div(call.out_columns(), kPanel);
  const Index granules = ceil_div(panels, plan.granule);
  const bool rounds_inputs = quantized && quantized->scheme.inputs != Inputs::kFloat;
  const Index widest = reads_strips(context, call) || rounds_inputs ? kWidePanels : kTaskPanels;
  const Index tasks = ceil_div(panels, widest) * plan.row_tasks;
  plan.column_tasks = min(granules, ceil_div(round_up(tasks, plan.workers), plan.row_tasks));
  plan.task_panels = ceil_div(granules, plan.column_tasks) * plan.granule;
}

void plan_slices(LinearPlan& plan, const Context& context, const Linear& call) {
  const Kernels& kernels = context.kernels(call.shape.dtype);
  const Index depth = call.shape.depth;
  const Index block_depth = context.caches.l2 * 3 / 8 / (plan.task_rows * plan.left_bytes);
  const auto depth_of = [&](Index bytes) { return bytes / (plan.slice_panels * kPanel * kernels.element_bytes); };

  plan.slice_panels = plan.granule;
  Index limit = 0;
  Index multiple = kChunk;
  if (call.weight.quantized) {
    limit = max(256, 2 * context.caches.l1 / (plan.slice_panels * kPanel));
    multiple = 4 * kChunk;  // So that no slice cuts a group of the usual sizes.
  } else if (call.is_compressed()) {
    // With few rows, a slice should still be in L1 when it is multiplied.
    limit = max(kChunk, depth_of(plan.task_rows <= 2 ? context.caches.l1 / 3 : 2 * context.caches.l1));
  } else if (call.weight.panels.data) {
    // A tile of four panels reads four streams, and the hardware's prefetcher does best left alone with them.
    // Otherwise slices may overflow L1: reading them from L2 costs less than reloading the sums more often.
    plan.prefetch = plan.task_rows > kernels.linear.tile_rows || plan.granule < 4;
    limit = plan.prefetch ? max(256, depth_of(2 * context.caches.l1)) : block_depth;
  } else if (reads_strips(context, call)) {
    plan.in_place = true;
    plan.slice_panels = plan.task_panels;
    limit = 256;
  } else if (call.weight.plain.column_stride != 1) {
    plan.slice_panels = min(plan.task_panels, round_up(8, plan.granule));  // Four lines or more of each row.
    limit = 256;
  } else if (plan.task_rows <= kTransposingRows && kernels.linear.multiply_plain) {
    plan.in_place = true;
    plan.slice_panels = 1;
    limit = depth_of(context.caches.l2 / 4);
  } else {
    limit = max(256, depth_of(context.caches.l1 / 2));
  }
  plan.slice_depth = even_part(depth, min(limit, block_depth), multiple);
  plan.block_depth = max(1, min(block_depth / plan.slice_depth, ceil_div(depth, plan.slice_depth))) * plan.slice_depth;
  if (call.weight.plain.column_stride > 1) plan.block_depth = plan.slice_depth;  // Memory runs along the columns.
}

}  // namespace

LinearPlan plan_linear(const Context& context, const Linear& call) {
  LinearPlan plan;
  plan_tasks(plan, context, call);
  plan_slices(plan, context, call);
  return plan;
}

GroupPlan plan_group(const Context& context, std::span<const Linear> calls) {
  // With no task above this share of a worker's load, the last one to finish is not much later than the first.
  constexpr Index kTasksPerWorker = 4;
  // Reading a weight from memory takes about as long as the arithmetic of four rows.
  const auto cost_of = [](Index rows, Index columns) { return (rows + 4) * columns; };
  Index cost = 0;
  for (const Linear& call : calls) cost += cost_of(call.rows, call.out_columns());

  GroupPlan group = {workers_for(context, cost / 4 * calls[0].shape.depth, kWeightsPerWorker)};
  const Index parts = group.workers == 1 ? 1 : group.workers * kTasksPerWorker;
  for (Index i = 0; i < std::ssize(calls); ++i) {
    Context share = context;
    share.threads = ceil_div(parts * cost_of(calls[i].rows, calls[i].out_columns()), cost);
    const LinearPlan& plan = group.plans.emplace_back(plan_linear(share, calls[i]));
    for (Index task = 0; task < plan.row_tasks * plan.column_tasks; ++task) {
      group.tasks.push_back({i, task, cost_of(plan.task_rows, task_columns(plan, calls[i], task).size())});
    }
  }
  std::ranges::stable_sort(group.tasks, std::greater(), &GroupTask::cost);
  return group;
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
