// How a linear layer is cut up. No choice here changes a bit of the result.
#pragma once

#include <vector>

#include "core/linear.h"

namespace cpu_ops {

// A task is a rectangle of the output. It stages x one block of depth at a time, in L2, and passes the weight
// under that block in slices, each prefetched during the one before.
struct LinearPlan {
  Index workers = 0;
  Index row_tasks = 0;
  Index column_tasks = 0;
  Index task_rows = 0;  // These two are upper bounds: tasks share rows and panels as evenly as they can.
  Index task_panels = 0;
  Index stripe_tasks = 1;  // So many column tasks follow each other on the same rows.
  Index granule = 0;       // Tasks start at multiples of this many panels.
  Index left_bytes = 0;    // Of an element of staged x.
  Index block_depth = 0;
  Index slice_depth = 0;
  Index slice_panels = 0;
  bool in_place = false;  // A plain weight is read where it lies, and not packed on the way.
  bool prefetch = true;

  [[nodiscard]] Index tasks() const { return row_tasks * column_tasks; }
};

// The call has at least one row and one column.
LinearPlan plan_linear(const Context& context, const Linear& call);

struct GroupTask {
  Index call = 0;
  Index task = 0;
  Index cost = 0;
};

// Several layers that share the workers.
struct GroupPlan {
  Index workers = 0;
  std::vector<LinearPlan> plans;
  std::vector<GroupTask> tasks;  // Longest first.
};

GroupPlan plan_group(const Context& context, std::span<const Linear> calls);

Interval task_rows(const LinearPlan& plan, const Linear& call, Index task);
Interval task_columns(const LinearPlan& plan, const Linear& call, Index task);

}  // namespace cpu_ops
