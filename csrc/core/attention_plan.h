// How attention is cut up. No choice here changes a bit of the result.
//
// A row's context is cut into spans at fixed positions. Each span starts from an empty softmax state, and the
// spans are folded from left to right. It makes no difference whether one thread does that as it goes, or
// many threads take a span each and the fold follows.
#pragma once

#include <vector>

#include "core/attention.h"
#include "core/tasks.h"

namespace cpu_ops {

inline constexpr Index kSpanTokens = 4 * kTileTokens;

// Rows that share a request and a KV head, and so read each key and value once between them.
// Row i of a request is query i / group, at head i % group of the KV head's group.
struct RowBlock {
  const Request* request = nullptr;
  Index kv_head = 0;
  Interval rows;
  Interval tokens;  // All that the rows see.

  [[nodiscard]] Interval spans() const { return {tokens.begin / kSpanTokens, ceil_div(tokens.end, kSpanTokens)}; }

  // The same rows, over one span.
  [[nodiscard]] RowBlock part(Index span) const {
    return {request, kv_head, rows, {max(tokens.begin, span * kSpanTokens), min(tokens.end, (span + 1) * kSpanTokens)}};
  }

  [[nodiscard]] Index cost() const { return (rows.size() + kRowsPerRead) * max(1, tokens.size()); }
};

struct AttentionPlan {
  Index workers = 0;
  Index max_rows = 0;
  std::vector<RowBlock> whole;  // One task each, longest first.
  std::vector<RowBlock> split;  // Too long for that: one task for each span.
};

AttentionPlan plan_attention(const Context& context, const Attention& call);

}  // namespace cpu_ops
