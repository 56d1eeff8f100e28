// Rotary embedding. It uses no FMA, so that it gives the bits of the loop that Inductor would generate for it.
#pragma once

#include "contract/rowwise.h"
#include "kernels/simd/vector.h"

namespace cpu_ops {
namespace {

template <class V, class T>
void square(const std::byte* row, Index count, float* squares) {
  for (Index i = 0; i < count; i += V::kLanes) {
    const auto x = load_some<V>(as<T>(row) + i, count - i);
    store_some<V>(squares + i, x * x, count - i);
  }
}

template <class V, class T>
void rotate(const RotaryBlock& block) {
  const Index half = block.head_size / 2;
  const T* const weight = as<T>(block.norm_weight);
  for (Index r = 0; r < block.rows; ++r) {
    const T* const x = as<T>(block.x.data) + r * block.x.stride;
    const float* const cos = block.cos.data + r * block.cos.stride;
    const float* const sin = block.sin.data + r * block.sin.stride;
    T* const out = as<T>(block.out.data) + r * block.out.stride;
    for (Index i = 0; i < half; i += V::kLanes) {
      const auto load = [&](const auto* from) CPU_OPS_INLINE_LAMBDA { return load_some<V>(from + i, half - i); };
      auto x1 = load(x);
      auto x2 = load(x + half);
      if (block.norm_factors) {
        x1 = x1 * block.norm_factors[r] * load(weight);
        x2 = x2 * block.norm_factors[r] * load(weight + half);
      }
      store_some<V>(out + i, x1 * load(cos) - x2 * load(sin), half - i);
      store_some<V>(out + half + i, x2 * load(cos + block.second_half) + x1 * load(sin + block.second_half), half - i);
    }
  }
}

}  // namespace
}  // namespace cpu_ops
