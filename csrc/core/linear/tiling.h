// How a GEMM is cut into tasks, blocks and slices. No choice here changes a bit of the result.
//
// docs/internals/gemm.md draws the loops.
#pragma once

#include "core/linear/layer.h"

namespace cpu_ops {

// The output is a grid of tasks, which share its rows and panels as evenly as they can.
struct Tiling {
  Index m = 0;
  Index n = 0;  // The columns of the output.
  Index workers = 0;
  Index row_tasks = 0;
  Index column_tasks = 0;
  Index panel_multiple = 0;  // Each task starts at a multiple of this many panels.

  // Tasks are numbered stripe by stripe, and row by row within a stripe. A stripe is this many tasks wide. Consecutive
  // tasks thus have the same rows, and a worker can reuse its packed A.
  Index stripe_tasks = 1;

  WeightTraits traits;
  Blocking blocking;

  [[nodiscard]] Index tasks() const { return row_tasks * column_tasks; }
  [[nodiscard]] Index row_task_of(Index task) const;
  [[nodiscard]] Interval rows_of_row_task(Index row) const { return {m * row / row_tasks, m * (row + 1) / row_tasks}; }
  [[nodiscard]] Interval rows_of(Index task) const { return rows_of_row_task(row_task_of(task)); }
  [[nodiscard]] Interval columns_of(Index task) const;
};

// The output must have at least one row and one column.
Tiling choose_tiling(const Context& context, const LinearLayer& layer, Index m);

// Block sizes that are at least as large as those of any tiling of the layer for 1 to `max_m` rows, on any number of
// threads. They are only for sizing a workspace.
Tiling largest_tiling(const Context& context, const LinearLayer& layer, Index max_m);

}  // namespace cpu_ops
