// All that lies between a layer's QKV projection and its attention, in one pass: the norms of the queries and keys if
// the model has them, rotary embedding, and the write to the KV cache. The rotated keys exist only in the cache.
#pragma once

#include "core/attention/kv_cache.h"

namespace cpu_ops {

inline constexpr Index kMaxNormLanes = 64;

// RotaryBlock, in contract/rowwise.h, gives the arithmetic.
struct RotaryWrite {
  Index query_heads = 0;
  Heads<const std::byte> queries;
  Heads<const std::byte> keys;
  Heads<const std::byte> values;
  std::span<const Index> slots;  // One for each token.

  Rows<const float> cos;  // A row for each token.
  Rows<const float> sin;
  Index second_half = 0;

  const std::byte* query_norm = nullptr;  // The weight [head_size] of an RMSNorm over each head, or null.
  const std::byte* key_norm = nullptr;
  float norm_eps = 0;

  // A norm adds its squares as a vectorised loop of this many lanes does: each lane from left to right, and then the
  // upper half of the lanes to the lower half, until one is left. With Inductor's width, fusing changes no bit.
  Index norm_lanes = 1;

  std::byte* out = nullptr;  // The rotated queries, contiguous.
};

// The head size must be even. It refuses a bad slot before it writes anything, and allocates nothing.
void rotary_write(const Context& context, const KvCache& cache, const RotaryWrite& step);

}  // namespace cpu_ops
