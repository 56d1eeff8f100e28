// One linear layer of every expert, each on its own rows, in one parallel region.
#pragma once

#include <span>

#include "core/linear/prologue.h"
#include "core/linear/tiling.h"
#include "core/parallel/tasks.h"

namespace cpu_ops {

// The experts are stacked in one weight, and each starts on a panel. Their biases are [experts, N].
struct StackedLayer {
  LinearLayer first_expert;
  Index experts = 0;
};

// Refuses a projection, which `op` calls `name`, unless it holds `experts` layers of this shape.
StackedLayer checked_stack(const Context& context, const char* op, const char* name, const Projection& projection,
                           Index experts, const WeightShape& shape, const Fusion& fusion);

// The GEMM of one expert. Its tasks are handed out in ranges, so that a worker streams through neighbouring weights and
// packs A once for all of them.
struct ExpertGemm {
  LinearLayer layer;
  Tiling tiling;
  Index first_row = 0;
  Index ranges = 0;
  Index range_cost = 0;
  Index end_range = 0;  // The ranges of all experts are numbered through. This is the first number after this expert's.

  [[nodiscard]] Index first_range() const { return end_range - ranges; }
  [[nodiscard]] Interval tasks_of(Index range) const {
    const auto edge = [&](Index own) { return TaskRanges::first_task(own, tiling.tasks(), ranges); };
    return {edge(range - first_range()), edge(range - first_range() + 1)};
  }
};

struct GroupedSchedule {
  Index workers = 0;
  std::span<const ExpertGemm> gemms;  // Those with the longest ranges first. Experts with no rows are left out.
};

// Expert e has rows [row_starts[e], row_starts[e + 1]), and is cut into tasks according to its share of the work.
// `storage` has room for one entry for each expert.
GroupedSchedule schedule_experts(const Context& context, const StackedLayer& stack, std::span<const Index> row_starts,
                                 ExpertGemm* storage);

// How many rows each expert gets is known only when the layer runs. So this plan sizes its workspace for any
// distribution of up to `max_rows` rows, and run() builds the schedule in that workspace.
class GroupedGemmPlan {
 public:
  GroupedGemmPlan(const Context& context, const StackedLayer& stack, Index max_rows);

  [[nodiscard]] Index workspace_bytes() const { return workspace_bytes_; }

  // `x` and `out` are contiguous, with their rows sorted by expert. Allocates nothing.
  void run(std::span<const Index> row_starts, const std::byte* x, std::byte* out, std::byte* workspace) const;

 private:
  struct Workspace;

  Context context_;
  StackedLayer stack_;
  Tiling largest_;
  Index workspace_bytes_;
};

}  // namespace cpu_ops
