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

// If a task's rows of x fit L2 whole, they stay staged for the next task. That is worth halving the rows for. Tasks can
// then be narrow, so that workers end together, and a stripe of them shares one conversion.
constexpr Index kNarrowPanels = 8;
constexpr Index kStripePanels = 128;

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

// Rows times depths of x.
Index staged_elements(const Context& context, const LinearPlan& plan) {
  return context.caches.l2 * 3 / 8 / plan.left_bytes;
}

// Cuts rows and columns further than the caches ask, until the busiest worker has about its fair share. Tasks take
// whole tiles if that will do, and otherwise parts of them.
void share_out(LinearPlan& plan, Index rows, Index panels) {
  constexpr Index kFewestRows = 12;
  const LinearPlan least = plan;
  const Index fair = rows * panels / plan.workers;
  const Index most = min(plan.row_tasks + plan.workers, max(plan.row_tasks, rows / kFewestRows));
  Index best = INT64_MAX;
  for (Index granule = least.granule; granule > 0 && best > fair + fair / 12; granule /= 2) {
    const Index granules = ceil_div(panels, granule);
    for (Index row_tasks = least.row_tasks; row_tasks <= most && best > fair + fair / 14; ++row_tasks) {
      const Index column_tasks = min(granules, round_up(row_tasks * least.column_tasks, plan.workers) / row_tasks);
      const Index turns = ceil_div(row_tasks * column_tasks, plan.workers);
      const Index spanned = max(1, turns / row_tasks);  // Columns of tasks, over which uneven widths even out.
      const Index width = ceil_div(spanned * granules, column_tasks) * granule;
      const Index load = ceil_div(rows, row_tasks) * turns * width / spanned;
      if (load >= best) continue;
      best = load;
      plan.granule = granule;
      plan.row_tasks = row_tasks;
      plan.column_tasks = column_tasks;
    }
  }
  // With one task each, a worker that would not narrow the widest stays asleep.
  const Index granules = ceil_div(panels, plan.granule);
  if (plan.tasks() <= plan.workers) plan.column_tasks = ceil_div(granules, ceil_div(granules, plan.column_tasks));
  plan.workers = min(plan.workers, plan.tasks());
}

void plan_tasks(LinearPlan& plan, const Context& context, const Linear& call) {
  const std::optional<QuantizedWeight>& quantized = call.weight.quantized;
  const LinearKernels& floats = context.kernels(call.shape.dtype).linear;
  const QuantizedKernels* const codes =
      quantized ? &kernels_for(context, quantized->scheme, call.shape.dtype) : nullptr;
  const auto tile_panels = codes ? codes->tile_panels : floats.tile_panels;
  plan.left_bytes = codes ? codes->left_bytes : floats.left_bytes;
  plan.workers = workers_for(context, call.shape.columns * call.shape.depth * ceil_div(call.rows, kRowsPerRead),
                             kWeightsPerWorker);

  // A plain weight is packed again for each task, so that wants all the rows that it can get.
  const Index staying_rows = staged_elements(context, plan) / max(1, call.shape.depth);
  const bool shortens = !call.weight.plain.data && staying_rows >= kTaskRows / 2;
  plan.row_tasks = ceil_div(call.rows, shortens ? min(staying_rows, kTaskRows) : kTaskRows);
  const Index rows = ceil_div(call.rows, plan.row_tasks);
  const bool stays = rows <= staying_rows && call.weight.plain.column_stride <= 1;
  const bool wants_width = reads_strips(context, call) || (quantized && quantized->scheme.inputs != Inputs::kFloat);
  const Index width = stays ? kNarrowPanels : wants_width ? kWidePanels : kTaskPanels;

  // Few rows are bound by memory, and gain more from another worker than from a wide tile.
  const Index panels = ceil_div(call.out_columns(), kPanel);
  plan.granule = call.is_compressed() ? kBandPanels : tile_panels(rows);
  while (rows <= floats.tile_rows && plan.granule > 1 && panels < plan.granule * plan.workers * kTasksPerWorker)
    plan.granule /= 2;
  plan.column_tasks = ceil_div(panels, width);
  share_out(plan, call.rows, panels);

  plan.task_rows = ceil_div(call.rows, plan.row_tasks);
  plan.task_panels = ceil_div(ceil_div(panels, plan.granule), plan.column_tasks) * plan.granule;
  plan.slice_panels = call.is_compressed() ? kBandPanels : tile_panels(plan.task_rows);
  if (stays) plan.stripe_tasks = clamp(panels / plan.workers, kTaskPanels, kStripePanels) / width;
}

void plan_slices(LinearPlan& plan, const Context& context, const Linear& call) {
  const Kernels& kernels = context.kernels(call.shape.dtype);
  const Index depth = call.shape.depth;
  const Index block_depth = staged_elements(context, plan) / plan.task_rows;
  const auto depth_of = [&](Index bytes) { return bytes / (plan.slice_panels * kPanel * kernels.element_bytes); };

  Index limit = 0;
  Index multiple = kChunk;
  if (call.weight.quantized) {
    limit = max(256, 2 * context.caches.l1 / (plan.slice_panels * kPanel));
    multiple = 4 * kChunk;  // So that no slice cuts a group of the usual sizes.
  } else if (call.weight.panels.data || call.weight.compressed) {
    // A tile of four plain panels reads four streams, and the hardware's prefetcher does best left alone with them.
    // Otherwise slices may overflow L1: reading them from L2 costs less than reloading the sums more often.
    plan.prefetch = call.is_compressed() || plan.task_rows > kernels.linear.tile_rows ||
                    kernels.linear.tile_panels(plan.task_rows) < 4;
    limit = plan.prefetch ? max(64, depth_of(3 * context.caches.l1)) : block_depth;
  } else if (reads_strips(context, call)) {
    plan.in_place = true;
    plan.slice_panels = plan.task_panels;
    limit = 256;
  } else if (call.weight.plain.column_stride != 1) {
    plan.slice_panels = min(plan.task_panels, round_up(8, plan.slice_panels));  // Four lines or more of each row.
    limit = 256;
  } else if (plan.task_rows <= kTransposingRows && kernels.linear.multiply_plain) {
    plan.in_place = true;
    plan.slice_panels = 1;
    limit = depth_of(context.caches.l2 / 4);
  } else {
    limit = max(256, depth_of(context.caches.l1 / 2));
  }
  plan.slice_depth = even_part(depth, min(limit, block_depth), multiple);
  const Index slices = depth <= block_depth ? ceil_div(depth, plan.slice_depth) : block_depth / plan.slice_depth;
  plan.block_depth = max(1, slices) * plan.slice_depth;
  if (call.weight.plain.column_stride > 1) plan.block_depth = plan.slice_depth;  // Memory runs along the columns.
}

// A task's row and column among the tasks.
std::pair<Index, Index> place_of(const LinearPlan& plan, Index task) {
  const Index first_column = task / (plan.stripe_tasks * plan.row_tasks) * plan.stripe_tasks;
  const Index width = min(plan.stripe_tasks, plan.column_tasks - first_column);
  task -= first_column * plan.row_tasks;
  return {task / width, first_column + task % width};
}

}  // namespace

LinearPlan plan_linear(const Context& context, const Linear& call) {
  LinearPlan plan;
  plan_tasks(plan, context, call);
  plan_slices(plan, context, call);
  return plan;
}

GroupPlan plan_group(const Context& context, std::span<const Linear> calls) {
  const auto cost_of = [](Index rows, Index columns) { return (rows + kRowsPerRead) * columns; };
  Index cost = 0;
  for (const Linear& call : calls) cost += cost_of(call.rows, call.out_columns());

  GroupPlan group = {workers_for(context, cost / kRowsPerRead * calls[0].shape.depth, kWeightsPerWorker)};
  const Index parts = group.workers == 1 ? 1 : group.workers * kTasksPerWorker;
  for (Index i = 0; i < std::ssize(calls); ++i) {
    Context share = context;
    share.threads = ceil_div(parts * cost_of(calls[i].rows, calls[i].out_columns()), cost);
    const LinearPlan& plan = group.plans.emplace_back(plan_linear(share, calls[i]));
    for (Index task = 0; task < plan.tasks(); ++task) {
      group.tasks.push_back({i, task, cost_of(plan.task_rows, task_columns(plan, calls[i], task).size())});
    }
  }
  std::ranges::stable_sort(group.tasks, std::greater(), &GroupTask::cost);
  return group;
}

Interval task_rows(const LinearPlan& plan, const Linear& call, Index task) {
  const Index i = place_of(plan, task).first;
  return {call.rows * i / plan.row_tasks, call.rows * (i + 1) / plan.row_tasks};
}

Interval task_columns(const LinearPlan& plan, const Linear& call, Index task) {
  const Index unit = plan.granule * kPanel;
  const Index units = ceil_div(call.out_columns(), unit);
  const auto edge = [&](Index i) { return min(call.out_columns(), units * i / plan.column_tasks * unit); };
  const Index i = place_of(plan, task).second;
  return {edge(i), edge(i + 1)};
}

}  // namespace cpu_ops
