// Checks that paged and dense attention share.
#pragma once

#include <cmath>
#include <optional>

#include "torch/support/argument.h"

namespace cpu_ops {

inline void check_head_size(const Argument& argument, Index head_size) {
  if (head_size < 1 || head_size > kMaxHeadSize) {
    argument.refuse(" has a head size of ", head_size, ", but it must be from 1 to ", kMaxHeadSize);
  }
}

// Expanded tensors can have any size. This limit keeps the products of sizes from overflowing.
inline void check_length(const Argument& argument, Index length, const char* unit) {
  if (length > INT32_MAX) argument.refuse(" has ", length, " ", unit, ", but may have at most ", INT32_MAX);
}

// A block is the last two axes of a cache.
inline void check_block(const Argument& cache, Index size) {
  if (size < 1 || size % kPanel != 0) {
    cache.refuse(" has a block size of ", size, ", but it must be a positive multiple of ", kPanel);
  }
  if (cache.size(0) > 0 && (cache.stride(-1) != 1 || cache.stride(-2) != cache.size(-1))) {
    cache.refuse(" has strides of ", cache.stride(-2), " and ", cache.stride(-1),
                 " in a block, but blocks must be dense");
  }
}

inline void check_gqa_ratio(const Argument& query, Index heads, Index kv_heads) {
  if (kv_heads < 1 || heads % kv_heads != 0) {
    query.refuse(" has ", heads, " heads, but must have a multiple of the ", kv_heads, " KV heads");
  }
}

inline float softmax_scale(const char* op, std::optional<double> scale, Index head_size) {
  const auto value = static_cast<float>(scale.value_or(1 / std::sqrt(head_size)));
  if (!std::isfinite(value)) refuse(op, "scale is ", value, ", but must be finite");
  return value;
}

}  // namespace cpu_ops
