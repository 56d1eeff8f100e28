#include "core/moe/grouped_gemm.h"

#include <algorithm>
#include <stdexcept>
#include <tuple>

#include "core/error.h"
#include "core/linear/worker.h"
#include "core/parallel/tasks.h"

namespace cpu_ops {
namespace {

LinearLayer layer_of(const StackedLayer& stack, Index expert) {
  LinearLayer layer = stack.first_expert;
  Projection& projection = layer.projection;
  projection.first_panel = expert * layer.shape.panels();
  if (projection.bias) projection.bias += expert * layer.shape.n * element_bytes(layer.shape.dtype);
  return layer;
}

}  // namespace

StackedLayer checked_stack(const Context& context, const char* op, const char* name, const Projection& projection,
                           Index experts, const WeightShape& shape, const Fusion& fusion) {
  const Weight& weight = *projection.weight;
  if (weight.shape() != WeightShape{shape.dtype, experts * shape.panels() * kPanel, shape.k}) {
    refuse(op, name, " holds [", weight.shape().n, ", ", weight.shape().k, "] of ", name_of(weight.shape().dtype),
           ", but must hold ", experts, " experts of [", shape.n, ", ", shape.k, "] in the dtype of x");
  }
  if (const Index band = weight.traits(context, 1).band_panels; shape.panels() % band != 0) {
    refuse(op, name, " is ", weight.format_name(), ", so its experts must have a multiple of ", band * kPanel, " rows");
  }
  return {{.shape = shape, .projection = projection, .fusion = fusion}, experts};
}

GroupedSchedule schedule_experts(const Context& context, const StackedLayer& stack, std::span<const Index> row_starts,
                                 ExpertGemm* storage) {
  // The time for `m` rows by `n` columns is their arithmetic, plus reading the weights, which takes as long as the
  // arithmetic of rows_per_read more rows.
  const Index rows_per_read = context.tuning->rows_per_read;
  const auto cost_of = [&](Index m, Index n) { return m == 0 ? 0 : (m + rows_per_read) * n; };
  const auto rows_of = [&](Index expert) { return row_starts[expert + 1] - row_starts[expert]; };
  const Index n = stack.first_expert.out_columns();
  Index total_cost = 0;
  for (Index e = 0; e < stack.experts; ++e) total_cost += cost_of(rows_of(e), n);

  const Index work = total_cost / rows_per_read * stack.first_expert.shape.k;
  const Index workers = workers_for(context, work, context.tuning->weights_per_worker);
  const Index wanted_ranges = workers == 1 ? 1 : workers * kTasksPerWorker;

  const auto cut_up = [&](Index rows) -> ExpertGemm {
    // To cut the expert into its share of wanted_ranges, tile it as if there were a thread for each of those. Every
    // node holds a part of its columns, and should get as many.
    Context share = context;
    share.threads = round_up(ceil_div(wanted_ranges * cost_of(rows, n), total_cost), context.nodes);
    const Tiling tiling = choose_tiling(share, stack.first_expert, rows);
    const Index task_cost = cost_of(tiling.blocking.mc, ceil_div(n, tiling.column_tasks));
    // Experts differ in size, so their ranges are cut once more, to let the workers finish together. The more workers
    // there are, the more of them wait for the last.
    constexpr Index kManyWorkers = 16;
    const Index ranges = min(tiling.tasks(), workers == 1 ? 1 : (workers < kManyWorkers ? 2 : 4) * tiling.workers);
    return {.tiling = tiling, .ranges = ranges, .range_cost = task_cost * ceil_div(tiling.tasks(), ranges)};
  };

  Index count = 0;
  for (Index e = 0; e < stack.experts; ++e) {
    if (rows_of(e) == 0) continue;
    const bool is_like_last = count > 0 && storage[count - 1].tiling.m == rows_of(e);
    ExpertGemm& gemm = storage[count] = is_like_last ? storage[count - 1] : cut_up(rows_of(e));
    gemm.layer = layer_of(stack, e);
    gemm.first_row = row_starts[e];
    ++count;
  }

  const std::span gemms(storage, count);
  std::ranges::sort(gemms, {}, [](const ExpertGemm& gemm) { return std::tuple(-gemm.range_cost, gemm.first_row); });
  Index ranges = 0;
  for (ExpertGemm& gemm : gemms) gemm.end_range = ranges += gemm.ranges;
  return {workers, gemms};
}

struct GroupedGemmPlan::Workspace {
  Workspace(Arena& arena, const GroupedGemmPlan& plan)
      : gemms(arena.take<ExpertGemm>(plan.stack_.experts)),
        scales(arena, plan.stack_.first_expert, plan.largest_.traits, plan.largest_.m),
        max_worker_bytes(bytes_of<WorkerMemory>(plan.stack_.first_expert, plan.largest_)),
        worker_memory(arena.take<std::byte>(plan.context_.threads * max_worker_bytes)) {}

  ExpertGemm* gemms;
  RowScales scales;
  Index max_worker_bytes;
  std::byte* worker_memory;
};

GroupedGemmPlan::GroupedGemmPlan(const Context& context, const StackedLayer& stack, Index max_rows)
    : context_(context),
      stack_(stack),
      largest_(largest_tiling(context, stack.first_expert, max(1, max_rows))),
      workspace_bytes_(bytes_of<Workspace>(*this)) {}

void GroupedGemmPlan::run(std::span<const Index> row_starts, const std::byte* x, std::byte* out,
                          std::byte* workspace) const {
  const LinearLayer& layer = stack_.first_expert;
  const Index k = layer.shape.k;
  const Index n = layer.out_columns();
  if (row_starts.back() > largest_.m)
    refuse("moe", "there are ", row_starts.back(), " rows, but it was prepared for ", largest_.m);
  if (row_starts.back() == 0 || n == 0) return;
  Arena arena(workspace);
  const Workspace memory(arena, *this);
  const GroupedSchedule schedule = schedule_experts(context_, stack_, row_starts, memory.gemms);

  // Workers get only as much memory as this schedule needs, so most of the workspace is never touched.
  Index worker_bytes = 0;
  for (const ExpertGemm& gemm : schedule.gemms)
    worker_bytes = max(worker_bytes, bytes_of<WorkerMemory>(layer, gemm.tiling));
  if (worker_bytes > memory.max_worker_bytes) throw std::logic_error("cpu_ops.moe: a tiling exceeds largest_tiling()");

  memory.scales.compute(context_, layer, {x, k}, row_starts.back());
  const Index bytes = element_bytes(layer.shape.dtype);
  const Index ranges = schedule.gemms.back().end_range;
  const auto gemm_of = [&](Index range) -> const ExpertGemm& {
    return *std::ranges::upper_bound(schedule.gemms, range, {}, &ExpertGemm::end_range);
  };
  const auto home_of = [&](Index range) {
    const ExpertGemm& gemm = gemm_of(range);
    return node_of(gemm.tiling.columns_of(gemm.tasks_of(range).begin).begin, n, context_.nodes);
  };
  const auto first_read = [&](Index range) {
    if (range >= ranges) return Prefetch{};
    const ExpertGemm& gemm = gemm_of(range);
    return first_read_of(gemm.layer, gemm.tiling, gemm.tasks_of(range).begin);
  };
  run_with_queue(context_, ranges, schedule.workers, home_of, [&](QueueReader& queue, Index index) {
    for (Index range = queue.pop(); range < ranges; range = queue.pop()) {
      const ExpertGemm& gemm = gemm_of(range);
      const LinearBuffers buffers = {.x = {x + gemm.first_row * k * bytes, k},
                                     .out = {out + gemm.first_row * n * bytes, n}};
      const RowScales scales = memory.scales.skipping(gemm.first_row);
      LinearWorker worker(context_, gemm.layer, gemm.tiling, buffers, scales,
                          memory.worker_memory + index * worker_bytes);
      const Interval tasks = gemm.tasks_of(range);
      for (Index task = tasks.begin; task < tasks.end; ++task) {
        worker.run(task, [&] {
          return task + 1 < tasks.end ? first_read_of(gemm.layer, gemm.tiling, task + 1) : first_read(queue.peek());
        });
      }
    }
  });
}

}  // namespace cpu_ops
