#include "core/paged_attention.h"

#include <algorithm>
#include <vector>

#include "core/error.h"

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

void check_request(const Attention& call, const PagedBatch& batch, const Request& request, Index i) {
  const KvCache& cache = *call.cache;
  // Without an order between queries and keys, as in cross-attention, there may be more queries than keys.
  const bool ordered = call.causal || call.window > 0;
  if (request.length < (ordered ? request.queries : 0)) {
    refuse(kOp, "seq_lens[", i, "] is ", request.length, ", but the request has ", request.queries, " queries");
  }
  if (request.length > batch.table_width * cache.shape.size) {
    refuse(kOp, "seq_lens[", i, "] is ", request.length, ", but a row of block_table holds ",
           batch.table_width * cache.shape.size, " tokens");
  }
  if (request.queries == 0) return;
  const Index end = ceil_div(request.length, cache.shape.size);
  for (Index b = call.visible(request, 0).begin / cache.shape.size; b < end; ++b) {
    if (request.blocks[b] < 0 || request.blocks[b] >= cache.blocks) {
      refuse(kOp, "block_table[", i, ", ", b, "] is ", request.blocks[b], ", but kv_cache has ", cache.blocks,
             " blocks");
    }
  }
}

}  // namespace

void paged_attention(const Context& context, Attention call, const PagedBatch& batch) {
  check_starts(batch);
  const Index bytes = context.kernels(call.dtype).element_bytes;
  const Heads<std::byte> out = {batch.out, call.heads * call.head_size, call.head_size};

  std::vector<Request> requests(batch.seq_lens.size());
  for (Index i = 0; i < std::ssize(requests); ++i) {
    const Index start = batch.query_start_loc[i];
    Request& request = requests[i];
    request.queries = batch.query_start_loc[i + 1] - start;
    request.length = batch.seq_lens[i];
    request.first_position = request.length - request.queries;
    request.query = {batch.query.at(start, 0, bytes), batch.query.token_stride, batch.query.head_stride};
    request.out = {out.at(start, 0, bytes), out.token_stride, out.head_stride};
    request.blocks = batch.block_table.data + i * batch.block_table.stride;
    check_request(call, batch, request, i);
  }

  call.requests = requests;
  if (!context.checks_only) attention(context, call);
  std::fill(out.at(batch.query_start_loc.back(), 0, bytes), out.at(batch.tokens, 0, bytes), std::byte{0});
}

}  // namespace cpu_ops
