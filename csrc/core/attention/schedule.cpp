#include "core/attention/schedule.h"

#include <algorithm>
#include <tuple>

#include "core/attention/shared_prefix.h"
#include "core/parallel/tasks.h"

namespace cpu_ops {
namespace {

// The most rows that a block may have, in a batch of `queries`. More rows read the keys less often. But a row's query
// and two softmax states should stay in L2, and there should be enough blocks for all threads.
Index rows_per_block(const Context& context, const AttentionLayer& layer, Index queries) {
  const Tuning& tuning = *context.tuning;
  const Index row_bytes = 3 * (layer.head_size + kStateValues) * static_cast<Index>(sizeof(float));
  const Index that_fit = share_of(context.caches.l2, tuning.attention_rows_l2) / row_bytes;
  const Index that_balance = queries * layer.heads / (context.threads * kTasksPerWorker);
  Index rows = clamp(min(that_fit, that_balance), tuning.attention_min_rows, tuning.attention_max_rows);
  // Each block packs a latent cache anew, so it takes at least all heads of a query. Threads then share the context.
  if (layer.is_latent()) rows = max(rows, layer.heads);
  return round_up(rows, context.kernels(layer.dtype).gemm.mr);
}

}  // namespace

ScheduleBounds schedule_bounds(const Context& context, const AttentionLayer& layer, const BatchLimits& limits) {
  const Index rows = limits.queries * layer.gqa_ratio();
  return {
      // Each request has at most one block for each KV head that is not full.
      .blocks = layer.kv_heads * (limits.requests + rows / rows_per_block(context, layer, 0)),
      // Each split block costs more than this fraction of the whole batch.
      .split_blocks = context.threads == 1 ? 0 : context.threads * kTasksPerWorker,
      .rows = min(rows, rows_per_block(context, layer, limits.queries)),
  };
}

AttentionSchedule schedule_attention(const Context& context, const AttentionLayer& layer,
                                     std::span<const Request> requests, QueryBlock* storage) {
  const Tuning& tuning = *context.tuning;
  const Index ratio = layer.gqa_ratio();
  Index queries = 0;
  for (const Request& request : requests) queries += request.queries;
  const Index limit = rows_per_block(context, layer, queries);

  AttentionSchedule schedule;
  QueryBlock* end = storage;
  Index total_cost = 0;
  const auto add = [&](const QueryBlock& block) {
    *end++ = block;
    total_cost += block.cost(tuning);
    schedule.max_rows = max(schedule.max_rows, block.rows.size());
  };
  while (!requests.empty()) {
    const Request& request = requests[0];
    const Index all_rows = request.queries * ratio;
    const SharedPrefix shared = find_shared_prefix(layer, requests, limit);
    for (Index kv_head = 0; kv_head < layer.kv_heads; ++kv_head) {
      if (shared.requests > 1) {
        add({&request, kv_head, {0, shared.requests * all_rows}, {0, shared.tokens}, shared.requests});
        continue;
      }
      for (Index first = 0; first < all_rows; first += limit) {
        const Interval rows = {first, min(all_rows, first + limit)};
        const Interval tokens = {layer.visible(request, rows.begin / ratio).begin,
                                 layer.visible(request, (rows.end - 1) / ratio).end};
        add({&request, kv_head, rows, tokens});
      }
    }
    requests = requests.subspan(shared.requests);
  }
  schedule.workers = workers_for(context, total_cost * layer.head_size, tuning.attention_per_worker);

  const Index longest = schedule.workers == 1 ? total_cost : total_cost / (schedule.workers * kTasksPerWorker);
  QueryBlock* const first_split = std::partition(storage, end, [&](const QueryBlock& block) {
    return block.cost(tuning) <= longest || block.partitions_of_all_pieces() <= 1;
  });

  // Costs are compared only roughly. Blocks of about the same cost stay in the order in which they were made, where
  // neighbours read the same keys and so find them in the cache.
  const Index resolution = max(1, longest / kTasksPerWorker);
  std::ranges::sort(storage, first_split, {}, [&](const QueryBlock& block) {
    return std::tuple(-(block.cost(tuning) / resolution), block.request, block.kv_head, block.rows.begin);
  });
  schedule.whole = {storage, first_split};
  schedule.split = {first_split, end};
  return schedule;
}

}  // namespace cpu_ops
