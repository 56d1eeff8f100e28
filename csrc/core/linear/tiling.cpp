#include "core/linear/tiling.h"

#include "core/parallel/tasks.h"

namespace cpu_ops {
namespace {

// Gate and up weights share one tiling, so the one with the stricter alignment decides it.
const Weight& deciding_weight(const Context& context, const LinearLayer& layer, Index m) {
  const Weight& gate = *layer.projection.weight;
  const Weight* const up = layer.up.weight;
  return up && up->traits(context, m).band_panels > gate.traits(context, m).band_panels ? *up : gate;
}

// The panels that one kernel call takes, for a task of `m` rows.
Index kernel_panels(const WeightTraits& traits, Index m) {
  return traits.band_panels > 1 ? traits.band_panels : traits.nr_panels(m);
}

// The most elements that packed A may have.
Index a_block_elements(const Context& context, const WeightTraits& traits) {
  return share_of(context.caches.l2, context.tuning->a_block_l2) / traits.a_bytes;
}

// A gated task holds both parts side by side, and its up part may start inside a panel and so reach into one more. The
// stride is an odd number of cache lines, which spreads the rows over all cache sets.
Index c_stride_for(const LinearLayer& layer, Index nc_panels) {
  return ((layer.fusion.gated ? 2 * nc_panels + 1 : nc_panels) | 1) * kPanel;
}

// Cuts the grid finer than the caches require, until the busiest worker has little more than its fair share.
//
// It tries more and more row tasks, each time with as many column tasks as give all workers the same number of tasks.
// If that is not enough, it halves panel_multiple, which makes some kernel calls narrower than the best microkernel.
void balance(Tiling& tiling, Index panels) {
  // Each row task reads all of B. Many cores share little bandwidth, so shorter tasks would only wait for memory.
  constexpr Index kFewestRows = 24;
  const Tiling coarsest = tiling;
  const Index m = tiling.m;
  const Index workers = tiling.workers;
  const Index most_row_tasks = min(tiling.row_tasks + workers, max(tiling.row_tasks, m / kFewestRows));

  // A load is in rows times panels. Row tasks are added until the busiest worker is within 1/14 of the fair load.
  // Narrow kernel calls cost more than short tasks do, so they are tried only if it is still over by more than 1/12.
  const Index fair_load = m * panels / workers;
  Index best_load = INT64_MAX;
  for (Index multiple = coarsest.panel_multiple; multiple > 0 && best_load > fair_load + fair_load / 12;
       multiple /= 2) {
    const Index units = ceil_div(panels, multiple);  // A unit is `multiple` panels, which no task divides.
    for (Index row_tasks = coarsest.row_tasks; row_tasks <= most_row_tasks && best_load > fair_load + fair_load / 14;
         ++row_tasks) {
      const Index column_tasks = min(units, round_up(row_tasks * coarsest.column_tasks, workers) / row_tasks);
      const Index tasks_per_worker = ceil_div(row_tasks * column_tasks, workers);

      // Estimate the busiest worker's load. A column of the grid is a whole number of units wide, so some are one unit
      // wider than others. A worker has consecutive tasks. If those cover several columns, it gets about their mean
      // width.
      const Index grid_columns = max(1, tasks_per_worker / row_tasks);
      const Index panels_covered = ceil_div(grid_columns * units, column_tasks) * multiple;
      const Index load = ceil_div(m, row_tasks) * tasks_per_worker * panels_covered / grid_columns;
      if (load >= best_load) continue;
      best_load = load;
      tiling.panel_multiple = multiple;
      tiling.row_tasks = row_tasks;
      tiling.column_tasks = column_tasks;
    }
  }

  // With at most one task for each worker, the widest task sets the time. Use the fewest workers that reach that width.
  const Index units = ceil_div(panels, tiling.panel_multiple);
  if (tiling.tasks() <= workers) tiling.column_tasks = ceil_div(units, ceil_div(units, tiling.column_tasks));
  tiling.workers = min(workers, tiling.tasks());
}

// Sets the grid of tasks, and so MC and NC.
void choose_tasks(Tiling& tiling, const Context& context, const WeightShape& shape) {
  const Tuning& tuning = *context.tuning;
  const WeightTraits& traits = tiling.traits;
  const Index m = tiling.m;
  tiling.workers =
      workers_for(context, shape.n * shape.k * ceil_div(m, tuning.rows_per_read), tuning.weights_per_worker);

  // If all of K fits in one block of A, a worker packs its rows once and reuses them for many tasks. To get that, tasks
  // may be as short as MC / 2, unless B is packed again for each task.
  const Index rows_that_fit = a_block_elements(context, traits) / max(1, shape.k);
  const bool shortens_tasks = !traits.packs_b && rows_that_fit >= ceil_div(tuning.mc, 2);
  tiling.row_tasks = ceil_div(m, shortens_tasks ? min(rows_that_fit, tuning.mc) : tuning.mc);
  const Index rows = ceil_div(m, tiling.row_tasks);
  const bool reuses_a = rows <= rows_that_fit && !traits.runs_along_n;
  const Index usual_width = traits.prefers_wide_tasks ? tuning.wide_nc_panels : tuning.nc_panels;
  const Index width = reuses_a ? tuning.narrow_nc_panels : usual_width;

  // With few rows the GEMM is bound by memory, and gains more from another worker than from a wide microkernel.
  const Index panels = ceil_div(tiling.n, kPanel);
  const bool is_memory_bound = rows <= context.kernels(shape.dtype).gemm.mr;
  tiling.panel_multiple = kernel_panels(traits, rows);
  while (is_memory_bound && tiling.panel_multiple > 1 &&
         panels < tiling.panel_multiple * tiling.workers * kTasksPerWorker) {
    tiling.panel_multiple /= 2;
  }
  tiling.column_tasks = ceil_div(panels, width);
  balance(tiling, panels);

  tiling.blocking.mc = ceil_div(m, tiling.row_tasks);
  tiling.blocking.nc_panels =
      ceil_div(ceil_div(panels, tiling.panel_multiple), tiling.column_tasks) * tiling.panel_multiple;
  if (reuses_a) {
    // Number the tasks so that a worker goes along the same rows, for about its share of the columns. Where packing A
    // is costly, workers divide the rows among them first, so that fewer pack the same ones.
    const Index on_same_rows = max(context.nodes, ceil_div(tiling.workers, tiling.row_tasks));
    const Index stripe =
        traits.prefers_wide_tasks
            ? round_up(clamp(panels / on_same_rows, tuning.nc_panels, tuning.wide_stripe_panels), width)
            : clamp(panels / tiling.workers, tuning.nc_panels, tuning.stripe_panels);
    tiling.stripe_tasks = max(1, stripe / width);
  }
}

// Sets the size of a slice, and KC.
void choose_slices(Tiling& tiling, const Context& context, const Weight& weight) {
  Blocking& blocking = tiling.blocking;
  const Index k = weight.shape().k;
  const Index most_kc = max(1, a_block_elements(context, tiling.traits) / blocking.mc);
  blocking.kc = most_kc;
  blocking.slice_panels = kernel_panels(tiling.traits, blocking.mc);
  weight.choose_slices(context, tiling.m, blocking);

  // Make the slices equal. A short one would end before it had prefetched the slice that follows it.
  const Index slices = max(1, ceil_div(k, clamp(blocking.slice_k, 1, most_kc)));
  blocking.slice_k = round_up(max(1, ceil_div(k, slices)), tiling.traits.k_multiple);

  const Index slices_per_block = k <= most_kc ? ceil_div(k, blocking.slice_k) : most_kc / blocking.slice_k;
  blocking.kc = (tiling.traits.runs_along_n ? 1 : max(1, slices_per_block)) * blocking.slice_k;
}

struct GridPosition {
  Index row;
  Index column;
};

GridPosition position_of(const Tiling& tiling, Index task) {
  const Index first_column = task / (tiling.stripe_tasks * tiling.row_tasks) * tiling.stripe_tasks;
  const Index stripe_width = min(tiling.stripe_tasks, tiling.column_tasks - first_column);
  const Index task_in_stripe = task - first_column * tiling.row_tasks;
  return {task_in_stripe / stripe_width, first_column + task_in_stripe % stripe_width};
}

}  // namespace

Index Tiling::row_task_of(Index task) const { return position_of(*this, task).row; }

Interval Tiling::columns_of(Index task) const {
  const Index unit = panel_multiple * kPanel;
  const Index units = ceil_div(n, unit);
  const auto edge = [&](Index column) { return min(n, units * column / column_tasks * unit); };
  const Index column = position_of(*this, task).column;
  return {edge(column), edge(column + 1)};
}

Tiling choose_tiling(const Context& context, const LinearLayer& layer, Index m) {
  const Weight& weight = deciding_weight(context, layer, m);
  Tiling tiling = {.m = m, .n = layer.out_columns(), .traits = weight.traits(context, m)};
  choose_tasks(tiling, context, layer.shape);
  choose_slices(tiling, context, weight);
  tiling.blocking.c_stride = c_stride_for(layer, tiling.blocking.nc_panels);
  return tiling;
}

Tiling largest_tiling(const Context& context, const LinearLayer& layer, Index max_m) {
  const Tuning& tuning = *context.tuning;
  Tiling tiling = {.m = max_m, .n = layer.out_columns()};
  tiling.traits = deciding_weight(context, layer, max_m).traits(context, max_m);

  // One row has the widest microkernel, and a task's width is rounded up to a multiple of that.
  const Index widest_kernel = kernel_panels(tiling.traits, 1);
  const Index widest_task = max(tuning.nc_panels, max(tuning.wide_nc_panels, tuning.narrow_nc_panels));
  const Index nc_panels = min(ceil_div(tiling.n, kPanel), widest_task) + widest_kernel;
  const Index slice_k = round_up(max(1, layer.shape.k), tiling.traits.k_multiple);
  tiling.blocking = {
      .mc = min(max_m, tuning.mc),
      .nc_panels = nc_panels,
      .kc = layer.shape.k + slice_k,  // An upper bound on K rounded up to whole slices.
      .slice_panels = tiling.traits.packs_b ? nc_panels : widest_kernel,
      .slice_k = slice_k,
      .c_stride = c_stride_for(layer, nc_panels),
  };
  return tiling;
}

}  // namespace cpu_ops
