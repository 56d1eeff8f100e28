#include "core/attention_plan.h"

#include <algorithm>

#include "core/tasks.h"

namespace cpu_ops {
namespace {

// About ten microseconds of multiply-adds.
constexpr Index kWorkPerWorker = 1 << 16;

// As many rows as keep their queries and both their states in a third of L2, in whole tiles.
Index block_rows(const Context& context, const Attention& call) {
  const Index tile_rows = context.kernels(call.dtype).linear.tile_rows;
  const Index row_bytes = 3 * (call.head_size + kStateValues) * static_cast<Index>(sizeof(float));
  Index rows = 0;
  for (const Request& request : call.requests) rows += request.queries * call.heads;
  const Index fair = rows / (context.threads * kTasksPerWorker);
  return round_up(clamp(min(context.caches.l2 / 3 / row_bytes, fair), 24, 192), tile_rows);
}

}  // namespace

AttentionPlan plan_attention(const Context& context, const Attention& call) {
  const Index limit = block_rows(context, call);
  AttentionPlan plan;
  Index cost = 0;
  for (const Request& request : call.requests) {
    const Index rows = request.queries * call.group();
    for (Index kv_head = 0; kv_head < call.kv_heads; ++kv_head) {
      for (Index row = 0; row < rows; row += limit) {
        const Index end = min(rows, row + limit);
        const Interval tokens = {call.visible(request, row / call.group()).begin,
                                 call.visible(request, (end - 1) / call.group()).end};
        cost += plan.whole.emplace_back(RowBlock{&request, kv_head, {row, end}, tokens}).cost();
        plan.max_rows = max(plan.max_rows, end - row);
      }
    }
  }
  plan.workers = workers_for(context, cost * call.head_size, kWorkPerWorker);

  const Index longest = plan.workers == 1 ? cost : cost / (plan.workers * kTasksPerWorker);
  const auto too_long = [&](const RowBlock& block) { return block.cost() > longest && block.spans().size() > 1; };
  std::ranges::copy_if(plan.whole, std::back_inserter(plan.split), too_long);
  std::erase_if(plan.whole, too_long);

  // Blocks that are short beside the whole stay in their order, where neighbours share keys in the cache.
  const Index step = max(1, longest / kTasksPerWorker);
  std::ranges::stable_sort(plan.whole, std::greater(), [&](const RowBlock& block) { return block.cost() / step; });
  return plan;
}

}  // namespace cpu_ops
