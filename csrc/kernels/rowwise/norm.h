// RMSNorm, done while a linear layer reads its input.
#pragma once

#include "contract/gemm.h"
#include "kernels/simd/vector.h"

namespace cpu_ops {
namespace {

template <class V, class T>
float sum_squares(const std::byte* row, Index depth) {
  constexpr int kChains = 4;  // To hide the latency of an FMA.
  typename V::Floats sums[kChains] = {};
  for (Index k = 0; k < depth; k += kChains * V::kLanes) {
    CPU_OPS_UNROLL
    for (int i = 0; i < kChains; ++i) {
      const Index at = k + i * V::kLanes;
      if (at >= depth) break;
      const auto x = load_some<V>(as<T>(row) + at, depth - at);
      sums[i] = V::fma(x, x, sums[i]);
    }
  }
  return V::reduce_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

template <class V, class T>
void stage_scaled(Rows<const std::byte> in, Index rows, Index depth, const Scaling& scaling, Rows<std::byte> left) {
  const T* const weight = as<T>(scaling.by_k);
  for (Index r = 0; r < rows; ++r) {
    const T* const from = as<T>(in.data) + r * in.stride;
    auto* const to = as<typename V::Left>(left.data) + r * left.stride;
    const float scale = scaling.by_row[r];
    for (Index k = 0; k < depth; k += V::kLanes) {
      V::store(to + k, load_some<V>(from + k, depth - k) * scale * load_some<V>(weight + k, depth - k));
    }
  }
}

}  // namespace
}  // namespace cpu_ops
