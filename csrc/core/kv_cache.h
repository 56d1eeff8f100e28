// The paged KV cache, and writing to it.
#pragma once

#include <span>

#include "core/context.h"

namespace cpu_ops {

// Elements [tokens, heads, head_size], of which only the last axis is dense.
template <class Byte>
struct Heads {
  Byte* data = nullptr;
  Index token_stride = 0;
  Index head_stride = 0;

  [[nodiscard]] Byte* at(Index token, Index head, Index element_bytes) const {
    return data + (token * token_stride + head * head_stride) * element_bytes;
  }
};

struct KvCache {
  Dtype dtype = Dtype::kFloat32;  // Of the keys and queries that it meets.
  Index blocks = 0;
  Index heads = 0;
  BlockShape shape;
  Heads<std::byte> memory;  // Its first axis is blocks.
  CacheFormat format = CacheFormat::kLikeQuery;
  float key_scale = 1;
  float value_scale = 1;
};

// A slot of -1 skips a token. Of tokens with the same slot, the last one stays.
void write_kv_cache(const Context& context, const KvCache& cache, Heads<const std::byte> keys,
                    Heads<const std::byte> values, std::span<const Index> slots);

}  // namespace cpu_ops
