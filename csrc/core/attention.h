// Attention over a batch of requests, whether their keys are in a paged cache or in dense arrays.
#pragma once

#include <span>

#include "core/kv_cache.h"

namespace cpu_ops {

struct Request {
  Index queries = 0;
  Index length = 0;          // Of the context.
  Index first_position = 0;  // Of the first query, in the context.
  Heads<const std::byte> query;
  Heads<std::byte> out;
  Heads<const std::byte> mask;  // Its last axis is the context.

  const std::int32_t* blocks = nullptr;  // Paged: the request's row of the block table.
  Heads<const std::byte> keys;           // Dense.
  Heads<const std::byte> values;
};

struct Attention {
  Dtype dtype = Dtype::kFloat32;
  Index heads = 0;
  Index kv_heads = 0;
  Index head_size = 0;
  std::span<const Request> requests;
  const KvCache* cache = nullptr;  // Null if the requests are dense.
  Scoring scoring;
  bool causal = false;
  Index window = 0;  // 0 for none.
  const float* slopes = nullptr;
  const float* sinks = nullptr;

  [[nodiscard]] Index group() const { return heads / kv_heads; }

  // The tokens that a query sees.
  [[nodiscard]] Interval visible(const Request& request, Index query) const {
    const Index position = request.first_position + query;
    const Index reach = window > 0 ? window : request.length + request.queries;
    return {max(0, position - reach + 1), min(request.length, position + (causal ? 1 : reach))};
  }
};

void attention(const Context& context, const Attention& call);

}  // namespace cpu_ops
