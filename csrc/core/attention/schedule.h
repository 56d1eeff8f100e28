// How a batch of attention is cut into tasks. No choice here changes a bit of the result.
//
// A long context can be split over threads, as in flash-decoding. To keep the bits the same whether or not it is, every
// context is always cut into partitions at fixed positions. Each partition starts from an empty softmax state (a
// running maximum, sum and output), and the states are merged from left to right. One thread may do that as it goes, or
// many may take a partition each and merge afterwards.
#pragma once

#include "core/attention/layer.h"

namespace cpu_ops {

inline constexpr Index kPartitionTokens = 4 * kTileTokens;

// Rows that share a request and a KV head, so that each key and value is read once for all of them.
// Row i of a request and KV head is query i / gqa_ratio, at the (i % gqa_ratio)th query head of that KV head.
struct QueryBlock {
  const Request* request = nullptr;
  Index kv_head = 0;
  Interval rows;
  Interval tokens;  // All that any of the rows attends to.

  [[nodiscard]] Interval partitions() const {
    return {tokens.begin / kPartitionTokens, ceil_div(tokens.end, kPartitionTokens)};
  }

  // The same rows, with only the tokens of one partition.
  [[nodiscard]] QueryBlock within(Index partition) const {
    return {request,
            kv_head,
            rows,
            {max(tokens.begin, partition * kPartitionTokens), min(tokens.end, (partition + 1) * kPartitionTokens)}};
  }

  // The time that the block takes: its arithmetic, plus the reading of its keys and values.
  [[nodiscard]] Index cost(const Tuning& tuning) const {
    return (rows.size() + tuning.rows_per_read) * max(1, tokens.size());
  }
};

struct AttentionSchedule {
  Index workers = 0;
  Index max_rows = 0;                 // Of any block.
  std::span<const QueryBlock> whole;  // Blocks that are one task each, longest first.
  std::span<const QueryBlock> split;  // Blocks that are too long for that, and have a task for each partition.
};

// Upper bounds on the schedule of any batch within some limits.
struct ScheduleBounds {
  Index blocks = 0;
  Index split_blocks = 0;
  Index rows = 0;  // Of any block.
};

ScheduleBounds schedule_bounds(const Context& context, const AttentionLayer& layer, const BatchLimits& limits);

// The result points into `storage`, which has room for ScheduleBounds::blocks.
AttentionSchedule schedule_attention(const Context& context, const AttentionLayer& layer,
                                     std::span<const Request> requests, QueryBlock* storage);

}  // namespace cpu_ops
