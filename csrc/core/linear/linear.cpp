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

}  // namespace

struct LinearPlan::Workspace {
  Workspace(Arena& arena, const LinearPlan& plan)
      : scales(arena, plan.layer_, plan.tiling_.traits, plan.tiling_.m),
        worker_memory(arena.take<std::byte>(plan.tiling_.workers * plan.worker_bytes_)) {}

  RowScales scales;
  std::byte* worker_memory;
};

LinearPlan::LinearPlan(const Context& context, const LinearLayer& layer, Index m) : context_(context), layer_(layer) {
  check(layer);
  if (m == 0 || layer.out_columns() == 0) return;
  tiling_ = choose_tiling(context, layer, m);
  worker_bytes_ = bytes_of<WorkerMemory>(layer, tiling_);
  workspace_bytes_ = bytes_of<Workspace>(*this);
}

void LinearPlan::run(const LinearBuffers& buffers, std::byte* workspace) const {
  if (tiling_.tasks() == 0) return;
  Arena arena(workspace);
  const Workspace memory(arena, *this);
  memory.scales.compute(context_, layer_, buffers.x, tiling_.m);

  TaskRanges ranges(tiling_.tasks(), tiling_.workers, context_.nodes);
  run_workers(context_, tiling_.workers, [&](Index index) {
    LinearWorker worker(context_, layer_, tiling_, buffers, memory.scales,
                        memory.worker_memory + index * worker_bytes_);
    const Index last = ranges.first_task(index + 1) - 1;
    ranges.drain(index, [&](Index task) { worker.run(task, task == last); });
  });
}

void linear(const Context& context, const LinearLayer& layer, Index m, const LinearBuffers& buffers) {
  const LinearPlan plan(context, layer, m);
  if (!context.checks_only) plan.run(buffers, context.workspace(plan.workspace_bytes()));
}

}  // namespace cpu_ops
