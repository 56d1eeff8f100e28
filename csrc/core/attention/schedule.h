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
//
// A block may instead be a stack: all the rows of several neighbouring requests, one request after another. Its
// `tokens` are then the prefix that they share (see shared_prefix.h), and the rest of each request's context follows as
// a piece of its own.
struct QueryBlock {
  const Request* request = nullptr;  // The first of a stack.
  Index kv_head = 0;
  Interval rows;
  Interval tokens;    // All that any of the rows attends to, or a stack's prefix.
  Index stacked = 0;  // The requests of a stack, or 0 for any other block.

  // A block runs piece by piece. Piece 0 is the block itself, over `tokens`. Piece i + 1 is the rest of request i of a
  // stack.
  [[nodiscard]] Index pieces() const { return 1 + stacked; }
  [[nodiscard]] QueryBlock piece(Index i) const {
    if (i == 0) return *this;
    return {request + i - 1, kv_head, {0, rows.size() / stacked}, {tokens.end, request[i - 1].length}};
  }

  // Where a piece's rows start among those of the block.
  [[nodiscard]] Index first_row_of(Index piece) const { return piece == 0 ? 0 : (piece - 1) * (rows.size() / stacked); }

  [[nodiscard]] Interval partitions() const {
    return {tokens.begin / kPartitionTokens, ceil_div(tokens.end, kPartitionTokens)};
  }

  [[nodiscard]] Index partitions_of_all_pieces() const {
    Index count = 0;
    for (Index i = 0; i < pieces(); ++i) count += piece(i).partitions().size();
    return count;
  }

  // The same rows, with only the tokens of one partition.
  [[nodiscard]] QueryBlock within(Index partition) const {
    QueryBlock part = *this;
    part.tokens = {max(tokens.begin, partition * kPartitionTokens),
                   min(tokens.end, (partition + 1) * kPartitionTokens)};
    return part;
  }

  // The time that the block takes: its arithmetic, plus the reading of its keys and values.
  [[nodiscard]] Index cost(const Tuning& tuning) const {
    Index total = 0;
    for (Index i = 0; i < pieces(); ++i) {
      total += (piece(i).rows.size() + tuning.rows_per_read) * max(1, piece(i).tokens.size());
    }
    return total;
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
