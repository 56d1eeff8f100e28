// What attention computes, for a batch of requests whose keys and values are in a paged cache or in dense arrays.
#pragma once

#include <optional>

#include "core/attention/kv_cache.h"
#include "core/error.h"

namespace cpu_ops {

// One sequence of the batch. Its context is the tokens whose keys and values it can attend to.
struct Request {
  Index queries = 0;
  Index length = 0;          // Of the context.
  Index first_position = 0;  // The position of the first query in the context.
  Heads<const std::byte> query;
  Heads<std::byte> out;
  Heads<const std::byte> mask;  // [queries, heads, length], or null.

  Index number = 0;                      // For paged attention: the request's place in the batch.
  const std::int32_t* blocks = nullptr;  // Its row of the block table.
  Heads<const std::byte> keys;           // For dense attention.
  Heads<const std::byte> values;
};

// All that stays the same from one call of a layer to the next. It points to memory that must outlive it.
struct AttentionLayer {
  Dtype dtype = Dtype::kFloat32;
  Index heads = 0;
  Index kv_heads = 0;
  Index head_size = 0;
  std::optional<KvCache> cache;  // Absent for dense attention.
  Scoring scoring;
  bool causal = false;
  Index window = 0;               // The sliding window, or 0 for none.
  const float* slopes = nullptr;  // [heads], for ALiBi.
  const float* sinks = nullptr;   // [heads]

  // If set, the mask is [queries, heads, 1]: a row's one element applies to its whole context.
  bool mask_is_per_row = false;

  [[nodiscard]] bool is_latent() const { return cache && cache->is_latent(); }
  [[nodiscard]] Index value_size() const { return cache ? cpu_ops::value_size(cache->shape) : head_size; }

  // The query heads that share one KV head.
  [[nodiscard]] Index gqa_ratio() const { return heads / kv_heads; }

  // The tokens that one query of a request attends to, before any mask.
  [[nodiscard]] Interval visible(const Request& request, Index query) const {
    const Index position = request.first_position + query;
    const Index reach = window > 0 ? window : request.length + request.queries;
    return {max(0, position - reach + 1), min(request.length, position + (causal ? 1 : reach))};
  }
};

// The largest batch that a plan can run. The lengths of the contexts are not limited.
struct BatchLimits {
  Index requests = 0;
  Index queries = 0;  // Of all requests together.
};

inline void check_limits(const char* op, const BatchLimits& batch, const BatchLimits& limits) {
  if (batch.requests > limits.requests || batch.queries > limits.queries) {
    refuse(op, "the batch has ", batch.requests, " requests and ", batch.queries, " queries, but was prepared for ",
           limits.requests, " and ", limits.queries);
  }
}

}  // namespace cpu_ops
