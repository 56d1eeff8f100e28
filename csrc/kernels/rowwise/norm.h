// RMSNorm, fused into the linear layer that follows it. The core turns each row's sum of squares into a factor, and
// pack_a_scaled() applies that factor and the norm's weight while it packs A. So the norm needs no tensor of its own.
#pragma once

#include "kernels/gemm/pack.h"

namespace cpu_ops {
namespace {

template <class V, class T>
float sum_squares(const std::byte* row, Index k_size) {
  constexpr int kChains = 4;  // Independent sums, which hide the latency of an FMA.
  typename V::Floats sums[kChains] = {};
  for (Index k = 0; k < k_size; k += kChains * V::kLanes) {
    CPU_OPS_UNROLL
    for (int i = 0; i < kChains; ++i) {
      const Index at = k + i * V::kLanes;
      if (at >= k_size) break;
      const auto x = load_some<V>(as<T>(row) + at, k_size - at);
      sums[i] = V::fma(x, x, sums[i]);
    }
  }
  return V::reduce_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

template <class V, class T>
void pack_a_scaled(Rows<const std::byte> x, Index m, Index k_size, const Scaling& scaling, Rows<std::byte> a) {
  const T* const weight = as<T>(scaling.by_k);
  for (Index r = 0; r < m; ++r) {
    const T* const from = as<T>(x.data) + r * x.stride;
    const float scale = scaling.by_row[r];
    pack_a_row<V>({a, m, r}, k_size, [&](Index k, Index count) CPU_OPS_INLINE_LAMBDA {
      return load_some<V>(from + k, count) * scale * load_some<V>(weight + k, count);
    });
  }
}

}  // namespace
}  // namespace cpu_ops
