#include "core/linear/linear.h"

#include "core/error.h"
#include "core/linear/worker.h"
#include "core/parallel/tasks.h"

namespace cpu_ops {
namespace {

void check(const LinearLayer& layer) {
  constexpr const char* kOp = "linear";
  const Weight& weight = *layer.projection.weight;
  if (const Weight* const up = layer.up.weight) {
    if (up->shape() != weight.shape()) refuse(kOp, "up must have the shape and dtype of weight");
    if (!weight.pairs_with(*up) || !up->pairs_with(weight)) refuse(kOp, "up must be quantised as weight is");
  } else if (layer.fusion.gated && layer.shape.n % 2 != 0) {
    refuse(kOp, "weight has ", layer.shape.n, " rows, but gated takes an even number");
  }
}

// Whether the workers of a node pack A together, since each would otherwise pack rows that others pack too.
bool shares_a(const Context& context, const LinearLayer& layer, const Tiling& tiling) {
  const Tuning& tuning = *context.tuning;
  return tiling.traits.can_share_a && tiling.m >= tuning.shared_a_rows && layer.shape.k > 0 &&
         tiling.workers / context.nodes > tuning.shared_a_workers * tiling.row_tasks;
}

}  // namespace

struct LinearPlan::Workspace {
  Workspace(Arena& arena, const LinearPlan& plan)
      : scales(arena, plan.layer_, plan.tiling_.traits, plan.tiling_.m),
        worker_memory(arena.take<std::byte>(plan.tiling_.workers * plan.worker_bytes_)),
        shared_a(arena.take<std::byte>(plan.context_.nodes * plan.shared_a_bytes_)) {}

  RowScales scales;
  std::byte* worker_memory;
  std::byte* shared_a;
};

LinearPlan::LinearPlan(const Context& context, const LinearLayer& layer, Index m) : context_(context), layer_(layer) {
  check(layer);
  if (m == 0 || layer.out_columns() == 0) return;
  tiling_ = choose_tiling(context, layer, m);
  worker_bytes_ = bytes_of<WorkerMemory>(layer, tiling_);
  if (shares_a(context, layer, tiling_)) shared_a_bytes_ = LinearWorker::shared_a_bytes(layer, tiling_);
  workspace_bytes_ = bytes_of<Workspace>(*this);
}

void LinearPlan::run(const LinearBuffers& buffers, std::byte* workspace) const {
  if (tiling_.tasks() == 0) return;
  Arena arena(workspace);
  const Workspace memory(arena, *this);
  memory.scales.compute(context_, layer_, buffers.x, tiling_.m);

  const Index workers = tiling_.workers;
  const auto make_worker = [&](Index index) {
    const Index node = node_of(index, workers, context_.nodes);
    return LinearWorker(context_, layer_, tiling_, buffers, memory.scales, memory.worker_memory + index * worker_bytes_,
                        shared_a_bytes_ > 0 ? memory.shared_a + node * shared_a_bytes_ : nullptr);
  };
  if (shared_a_bytes_ > 0) {
    run_workers(context_, workers, [&](Index index) {
      const Interval local = share_of_node(node_of(index, workers, context_.nodes), workers, context_.nodes);
      make_worker(index).pack_shared_a({index - local.begin, local.size()});
    });
  }

  TaskRanges ranges(tiling_.tasks(), workers, context_.nodes);
  run_workers(context_, workers, [&](Index index) {
    LinearWorker worker = make_worker(index);
    // Any other task may be another worker's. With many cores a range has only a few slices, so prefetching past its
    // end would waste much of the bandwidth.
    const Interval own = {ranges.first_task(index), ranges.first_task(index + 1)};
    ranges.drain(index, [&](Index task) {
      const bool goes_on = own.begin <= task && task + 1 < own.end;
      worker.run(task, [&] { return goes_on ? first_read_of(layer_, tiling_, task + 1) : Prefetch{}; });
    });
  });
}

Prefetch LinearPlan::first_read(Index thread) const {
  const Index workers = tiling_.workers;
  const Index worker = first_worker_from(thread, workers, context_.threads);
  if (worker == workers || thread_of(worker, workers, context_.threads) != thread) return {};
  return first_read_of(layer_, tiling_, TaskRanges::first_task(worker, tiling_.tasks(), workers));
}

void linear(const Context& context, const LinearLayer& layer, Index m, const LinearBuffers& buffers) {
  const LinearPlan plan(context, layer, m);
  if (!context.checks_only) plan.run(buffers, context.workspace(plan.workspace_bytes()));
}

}  // namespace cpu_ops
