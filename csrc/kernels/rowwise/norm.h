// RMSNorm and LayerNorm. The core turns each row's sums into its moments. Those are applied, with the norm's weight and
// bias, while a linear layer packs A, so the norm needs no tensor of its own.
#pragma once

#include "kernels/gemm/pack.h"

namespace cpu_ops {
namespace {

// Sums a row in a fixed order. add(sum, k, count) returns `sum` with the terms of one vector added.
template <class V, class Add>
CPU_OPS_INLINE float sum_terms(Index k_size, Add add) {
  constexpr int kChains = 4;  // Independent sums, which hide the latency of an FMA.
  typename V::Floats sums[kChains] = {};
  for (Index k = 0; k < k_size; k += kChains * V::kLanes) {
    CPU_OPS_UNROLL
    for (int i = 0; i < kChains; ++i) {
      const Index at = k + i * V::kLanes;
      if (at >= k_size) break;
      sums[i] = add(sums[i], at, k_size - at);
    }
  }
  return V::reduce_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

template <class V, class T>
float sum(const std::byte* row, Index k_size) {
  return sum_terms<V>(k_size, [&](auto total, Index k, Index count)
                                  CPU_OPS_INLINE_LAMBDA { return total + load_some<V>(as<T>(row) + k, count); });
}

template <class V, class T>
float sum_squares(const std::byte* row, Index k_size, float mean) {
  // Loaded as the row is, this leaves the lanes past the row's end at zero.
  float means[V::kLanes];
  V::store(means, V::broadcast(mean));
  return sum_terms<V>(k_size, [&](auto total, Index k, Index count) CPU_OPS_INLINE_LAMBDA {
    const auto x = load_some<V>(as<T>(row) + k, count) - load_some<V>(means, count);
    return V::fma(x, x, total);
  });
}

// One row of x, after a norm.
template <class V, class T>
class NormalizedRow {
 public:
  CPU_OPS_INLINE NormalizedRow(const T* x, const Norm& norm, Index row)
      : x_(x), weight_(as<T>(norm.weight)), bias_(as<T>(norm.bias)), moments_(norm.moments[row]) {}

  // Its values from `k` on. If `count` is less than a vector, the other lanes are zeros.
  CPU_OPS_INLINE typename V::Floats operator()(Index k, Index count) const {
    const auto y = (load_some<V>(x_ + k, count) - moments_.mean) * moments_.factor * load_some<V>(weight_ + k, count);
    return bias_ ? y + load_some<V>(bias_ + k, count) : y;
  }

 private:
  const T* x_;
  const T* weight_;
  const T* bias_;
  RowMoments moments_;
};

template <class V, class T>
void normalize_row(const std::byte* x, Index k_size, const Norm& norm, std::byte* out) {
  const NormalizedRow<V, T> row(as<T>(x), norm, 0);
  for (Index k = 0; k < k_size; k += V::kLanes) store_some<V>(as<T>(out) + k, row(k, k_size - k), k_size - k);
}

template <class V, class T>
void pack_a_normalized(Rows<const std::byte> x, Index m, Index k_size, const Norm& norm, Rows<std::byte> a) {
  for (Index r = 0; r < m; ++r) {
    pack_a_row<V>({a, m, r}, k_size, NormalizedRow<V, T>(as<T>(x.data) + r * x.stride, norm, r));
  }
}

}  // namespace
}  // namespace cpu_ops
