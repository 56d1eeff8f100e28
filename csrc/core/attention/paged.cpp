#include "core/attention/paged.h"

#include <algorithm>

#include "core/attention/shared_prefix.h"
#include "core/parallel/arena.h"

namespace cpu_ops {
namespace {

constexpr const char* kOp = "paged_attention";

void check_starts(const PagedBatch& batch) {
  const std::span starts = batch.query_start_loc;
  if (starts[0] != 0) refuse(kOp, "query_start_loc[0] is ", starts[0], ", but must be 0");
  for (Index i = 1; i < std::ssize(starts); ++i) {
    if (starts[i] < starts[i - 1]) {
      refuse(kOp, "query_start_loc[", i, "] is ", starts[i], ", but must not be below the ", starts[i - 1],
             " before it");
    }
    if (starts[i] > batch.tokens) {
      refuse(kOp, "query_start_loc[", i, "] is ", starts[i], ", but query has ", batch.tokens, " tokens");
    }
  }
}

void check_request(const AttentionLayer& layer, const PagedBatch& batch, const Request& request, Index i) {
  const KvCache& cache = *layer.cache;
  // Causal and sliding-window attention take the queries to be the last tokens of the context. Cross-attention does
  // not, so it may have more queries than keys.
  const bool ordered = layer.causal || layer.window > 0;
  if (request.length < (ordered ? request.queries : 0)) {
    refuse(kOp, "seq_lens[", i, "] is ", request.length, ", but the request has ", request.queries, " queries");
  }
  if (request.length > batch.table_width * cache.shape.size) {
    refuse(kOp, "seq_lens[", i, "] is ", request.length, ", but a row of block_table holds ",
           batch.table_width * cache.shape.size, " tokens");
  }
  if (request.queries == 0) return;
  const Index end = ceil_div(request.length, cache.shape.size);
  for (Index b = layer.visible(request, 0).begin / cache.shape.size; b < end; ++b) {
    if (request.blocks[b] < 0 || request.blocks[b] >= cache.blocks) {
      refuse(kOp, "block_table[", i, ", ", b, "] is ", request.blocks[b], ", but kv_cache has ", cache.blocks,
             " blocks");
    }
  }
}

}  // namespace

PagedAttentionPlan::PagedAttentionPlan(const Context& context, const AttentionLayer& layer, const BatchLimits& limits)
    : layer_(layer), limits_(limits), checks_only_(context.checks_only), attention_(context, layer, limits) {}

Index PagedAttentionPlan::workspace_bytes() const {
  Arena arena;  // With no memory, it only measures.
  arena.take<Request>(limits_.requests);
  return arena.used() + attention_.workspace_bytes();
}

void PagedAttentionPlan::run(const PagedBatch& batch, std::byte* workspace) const {
  check_limits(kOp, {std::ssize(batch.seq_lens), batch.tokens}, limits_);
  check_starts(batch);
  const Index bytes = element_bytes(layer_.dtype);
  const Heads<std::byte> out = {batch.out, layer_.heads * layer_.head_size, layer_.head_size};

  Arena arena(workspace);
  const std::span requests(arena.take<Request>(limits_.requests), batch.seq_lens.size());
  for (Index i = 0; i < std::ssize(requests); ++i) {
    const Index start = batch.query_start_loc[i];
    const Index queries = batch.query_start_loc[i + 1] - start;
    requests[i] = {
        .queries = queries,
        .length = batch.seq_lens[i],
        .first_position = batch.seq_lens[i] - queries,
        .query = {batch.query.at(start, 0, bytes), batch.query.token_stride, batch.query.head_stride},
        .out = {out.at(start, 0, bytes), out.token_stride, out.head_stride},
        .blocks = batch.block_table.data + i * batch.block_table.stride,
    };
    check_request(layer_, batch, requests[i], i);
  }

  order_by_prefix(layer_, requests);
  if (!checks_only_) attention_.run(requests, workspace + arena.used());
  std::fill(out.at(batch.query_start_loc.back(), 0, bytes), out.at(batch.tokens, 0, bytes), std::byte{0});
}

void paged_attention(const Context& context, const AttentionLayer& layer, const PagedBatch& batch) {
  const PagedAttentionPlan plan(context, layer, {std::ssize(batch.seq_lens), batch.tokens});
  plan.run(batch, context.workspace(plan.workspace_bytes()));
}

}  // namespace cpu_ops
