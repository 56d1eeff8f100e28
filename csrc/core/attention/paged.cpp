#include "core/attention/paged.h"

#include <algorithm>
#include <tuple>

#include "core/attention/shared_prefix.h"
#include "core/parallel/arena.h"
#include "core/query_starts.h"

namespace cpu_ops {
namespace {

const char* op_of(const AttentionLayer& layer) { return layer.is_latent() ? "latent_attention" : "paged_attention"; }

Request request_of(const AttentionLayer& layer, const PagedBatch& batch, Index i) {
  const Index bytes = element_bytes(layer.dtype);
  const Heads<std::byte> out = {batch.out, layer.heads * layer.value_size(), layer.value_size()};
  const Index start = batch.query_start_loc[i];
  const Index queries = batch.query_start_loc[i + 1] - start;
  return {
      .queries = queries,
      .length = batch.seq_lens[i],
      .first_position = batch.seq_lens[i] - queries,
      .query = {batch.query.at(start, 0, bytes), batch.query.token_stride, batch.query.head_stride},
      .out = {out.at(start, 0, bytes), out.token_stride, out.head_stride},
      .number = i,
      .blocks = batch.block_table.data + i * batch.block_table.stride,
  };
}

void check_request(const AttentionLayer& layer, const PagedBatch& batch, const Request& request, Index i) {
  const KvCache& cache = *layer.cache;
  // Causal and sliding-window attention take the queries to be the last tokens of the context. Cross-attention does
  // not, so it may have more queries than keys.
  const bool ordered = layer.causal || layer.window > 0;
  if (request.length < (ordered ? request.queries : 0)) {
    refuse(op_of(layer), "seq_lens[", i, "] is ", request.length, ", but the request has ", request.queries,
           " queries");
  }
  if (request.length > batch.table_width * cache.shape.size) {
    refuse(op_of(layer), "seq_lens[", i, "] is ", request.length, ", but a row of block_table holds ",
           batch.table_width * cache.shape.size, " tokens");
  }
  if (request.queries == 0) return;
  const Index end = ceil_div(request.length, cache.shape.size);
  for (Index b = layer.visible(request, 0).begin / cache.shape.size; b < end; ++b) {
    if (request.blocks[b] < 0 || request.blocks[b] >= cache.blocks) {
      refuse(op_of(layer), "block_table[", i, ", ", b, "] is ", request.blocks[b], ", but kv_cache has ", cache.blocks,
             " blocks");
    }
  }
}

}  // namespace

PagedAttentionPlan::PagedAttentionPlan(const Context& context, const AttentionLayer& layer, const BatchLimits& limits)
    : layer_(layer), limits_(limits), checks_only_(context.checks_only), attention_(context, layer, limits) {}

Index PagedAttentionPlan::schedule_bytes() const {
  Arena arena;  // With no memory, it only measures.
  arena.take<Request>(limits_.requests);
  return arena.used() + attention_.schedule_bytes();
}

PagedSchedule PagedAttentionPlan::schedule(const PagedBatch& batch, std::byte* memory) const {
  check_limits(op_of(layer_), {std::ssize(batch.seq_lens), batch.tokens}, limits_);
  check_query_starts(op_of(layer_), batch.query_start_loc, "query", batch.tokens);
  Arena arena(memory);
  const std::span requests(arena.take<Request>(limits_.requests), batch.seq_lens.size());
  for (Index i = 0; i < std::ssize(requests); ++i) {
    requests[i] = request_of(layer_, batch, i);
    check_request(layer_, batch, requests[i], i);
  }
  order_by_prefix(layer_, requests);
  return {requests, attention_.schedule(requests, memory + arena.used())};
}

bool PagedAttentionPlan::schedules_like(const PagedAttentionPlan& other) const {
  const auto key = [](const PagedAttentionPlan& plan) {
    const AttentionLayer& layer = plan.layer_;
    return std::tuple(layer.dtype, layer.heads, layer.kv_heads, layer.head_size, layer.causal, layer.window,
                      layer.is_latent(), layer.cache->blocks, layer.cache->shape.size, plan.limits_.requests,
                      plan.limits_.queries);
  };
  return key(*this) == key(other);
}

void PagedAttentionPlan::run(const PagedBatch& batch, const PagedSchedule& schedule, std::byte* workspace) const {
  for (Request& request : schedule.requests) request = request_of(layer_, batch, request.number);
  if (!checks_only_) attention_.run(schedule.tasks, workspace + schedule_bytes());

  const Index token_bytes = layer_.heads * layer_.value_size() * element_bytes(layer_.dtype);
  std::fill(batch.out + batch.query_start_loc.back() * token_bytes, batch.out + batch.tokens * token_bytes,
            std::byte{0});
}

void paged_attention(const Context& context, const AttentionLayer& layer, const PagedBatch& batch) {
  const PagedAttentionPlan plan(context, layer, {std::ssize(batch.seq_lens), batch.tokens});
  plan.run(batch, context.workspace(plan.workspace_bytes()));
}

}  // namespace cpu_ops
