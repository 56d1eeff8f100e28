// The paged KV cache, and writing to it.
#pragma once

#include <span>

#include "core/context.h"

namespace cpu_ops {

// A view of elements [tokens, heads, head_size], whose last axis is contiguous.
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
  Dtype dtype = Dtype::kFloat32;  // Of the queries, keys and values that it is used with. It may itself be float8.
  Index blocks = 0;
  Index heads = 0;
  BlockShape shape;
  Heads<std::byte> memory;  // Its first axis counts blocks, not tokens.
  CacheFormat format = CacheFormat::kLikeQuery;
  float key_scale = 1;
  float value_scale = 1;
};

// Writes token i to slot slots[i], which is block * block size + offset. A slot of -1 skips the token. If several
// tokens have the same slot, the last one wins. It refuses a bad slot before it writes anything, and allocates nothing.
void write_kv_cache(const Context& context, const KvCache& cache, Heads<const std::byte> keys,
                    Heads<const std::byte> values, std::span<const Index> slots);

}  // namespace cpu_ops
