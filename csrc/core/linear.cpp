#include "core/linear.h"

#include <algorithm>
#include <cmath>

#include "core/float_task.h"
#include "core/quantized_task.h"
#include "core/tasks.h"

namespace cpu_ops {
namespace {

RowFacts take_facts(Arena& arena, const Linear& call) {
  RowFacts facts;
  if (call.norm.weight) facts.norm_scales = arena.take<float>(call.rows);
  if (call.weight.quantized && call.weight.quantized->scheme.inputs != Inputs::kFloat) {
    facts.input_scales = arena.take<float>(call.rows);
    facts.input_zero_points = arena.take<std::int32_t>(call.rows);
  }
  return facts;
}

// The scale and the zero point that take a row to int8. A row that is not finite gets NaN, and so gives NaN.
std::pair<float, std::int32_t> choose_rounding(const Scheme& scheme, Range range) {
  if (std::isnan(range.low)) return {range.low, 0};
  if (scheme.input_scale > 0) return {scheme.input_scale, scheme.input_zero_point};
  const bool symmetric = scheme.inputs == Inputs::kInt8;
  const float scale = symmetric ? std::max(range.high, -range.low) / 127 : (range.high - range.low) / 255;
  if (!std::isnormal(scale)) return {scale > 1 ? NAN : 1, 0};
  return {scale, symmetric ? 0 : static_cast<std::int32_t>(std::nearbyint(-128 - range.low / scale))};
}

void find_facts(const Context& context, const Linear& call, const RowFacts& facts, Index r) {
  const Kernels& kernels = context.kernels(call.shape.dtype);
  const std::byte* const row = call.x.data + r * call.x.stride * kernels.element_bytes;
  const Index depth = call.shape.depth;
  float factor = 1;
  if (facts.norm_scales) {
    factor = 1 / std::sqrt(kernels.linear.sum_squares(row, depth) / static_cast<float>(depth) + call.norm.eps);
    facts.norm_scales[r] = factor;
  }
  if (facts.input_scales) {
    const Scheme& scheme = call.weight.quantized->scheme;
    const Range range = kernels_for(context, scheme, call.shape.dtype).find_range(row, call.norm.weight, depth);
    std::tie(facts.input_scales[r], facts.input_zero_points[r]) =
        choose_rounding(scheme, {range.low * factor, range.high * factor});
  }
}

void find_facts(const Context& context, const Linear& call, const RowFacts& facts) {
  constexpr Index kElementsPerWorker = 1 << 16;
  constexpr Index kTaskRows = kCacheLine / sizeof(float);
  const Index workers = workers_for(context, call.rows * call.shape.depth, kElementsPerWorker);
  run_ranged(context, ceil_div(call.rows, kTaskRows), workers, [&](Index task, Index) {
    for (Index r = task * kTaskRows; r < min(call.rows, (task + 1) * kTaskRows); ++r)
      find_facts(context, call, facts, r);
  });
}

template <class Task>
void run_tasks(const Context& context, const Linear& call) {
  const LinearPlan plan = plan_linear(context, call);
  Arena sizes;
  RowFacts facts = take_facts(sizes, call);
  const Index bytes = scratch_bytes<Task>(context, call, plan, facts);
  Arena arena(context.workspace(sizes.used() + plan.workers * bytes));
  facts = take_facts(arena, call);
  std::byte* const scratch = arena.take<std::byte>(plan.workers * bytes);

  if (sizes.used() > 0) find_facts(context, call, facts);
  Ranges ranges(plan.tasks(), plan.workers);
  run_workers(context, plan.workers, [&](Index worker) {
    Arena own(scratch + worker * bytes);
    Task runner(own, context, call, plan, facts);
    ranges.drain(worker, [&](Index task) { runner.run(task); });
  });
}

template <class Task>
void run_group(const Context& context, std::span<const Linear> calls) {
  const GroupPlan group = plan_group(context, calls);
  std::vector<RowFacts> facts(calls.size());
  Arena sizes;
  Index bytes = 0;
  for (Index i = 0; i < std::ssize(calls); ++i) {
    facts[i] = take_facts(sizes, calls[i]);
    bytes = max(bytes, scratch_bytes<Task>(context, calls[i], group.plans[i], facts[i]));
  }
  Arena arena(context.workspace(sizes.used() + group.workers * bytes));
  for (Index i = 0; i < std::ssize(calls) && sizes.used() > 0; ++i) {
    facts[i] = take_facts(arena, calls[i]);
    find_facts(context, calls[i], facts[i]);
  }
  std::byte* const scratch = arena.take<std::byte>(group.workers * bytes);

  run_queued(context, std::ssize(group.tasks), group.workers, [&](Index index, Index worker) {
    const GroupTask& task = group.tasks[index];
    Arena own(scratch + worker * bytes);
    Task(own, context, calls[task.call], group.plans[task.call], facts[task.call]).run(task.task);
  });
}

}  // namespace

std::pair<WeightShape, Weight> open_any_packed(const Context& context, const char* op, std::span<const std::byte> bytes,
                                               Dtype dtype) {
  if (const std::optional quantized = open_quantized(context, op, bytes)) {
    return {{dtype, quantized->scheme.columns, quantized->scheme.depth}, {.quantized = quantized}};
  }
  if (const std::optional compressed = open_compressed(context, op, bytes)) {
    return {compressed->shape, {.compressed = compressed}};
  }
  const PackedWeight packed = open_packed(context, op, bytes);
  return {packed.shape, {.panels = packed.panels}};
}

void linear_group(const Context& context, std::span<const Linear> calls) {
  if (calls.empty()) return;
  calls[0].weight.quantized ? run_group<QuantizedTask>(context, calls) : run_group<FloatTask>(context, calls);
}

void linear(const Context& context, const Linear& call) {
  if (call.rows == 0 || call.out_columns() == 0 || context.checks_only) return;
  call.weight.quantized ? run_tasks<QuantizedTask>(context, call) : run_tasks<FloatTask>(context, call);
}

}  // namespace cpu_ops
