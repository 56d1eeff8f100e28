// The passes over a row of logits that sampling and routing do in vectors. The rest is scalar code in the core.
#pragma once

#include "kernels/simd/math.h"

namespace cpu_ops {
namespace {

template <class V, class T>
void widen(const std::byte* row, Index count, float* out) {
  for (Index i = 0; i < count; i += V::kLanes)
    store_some<V>(out + i, load_some<V>(as<T>(row) + i, count - i), count - i);
}

// Loads the vector that starts at logits[at]. NaNs, and lanes at or past `count`, become -infinity.
template <class V, class T>
CPU_OPS_INLINE typename V::Floats load_logits(const std::byte* logits, Index at, Index count) {
  const auto x = load_some<V>(as<T>(logits) + at, count - at);
  const auto inside = lane_numbers<V>() < static_cast<std::int32_t>(min(count - at, V::kLanes));
  return (inside & (x == x)) ? x : V::broadcast(-kInfinity);
}

template <class V, class T>
float max_logit(const std::byte* logits, Index count) {
  auto largest = V::broadcast(-kInfinity);
  auto other = largest;  // Two chains hide the latency.
  Index i = 0;
  for (; i + 2 * V::kLanes <= count; i += 2 * V::kLanes) {
    const auto first = V::load(as<T>(logits) + i);
    const auto second = V::load(as<T>(logits) + i + V::kLanes);
    largest = first > largest ? first : largest;  // A NaN is never greater.
    other = second > other ? second : other;
  }
  largest = V::max(largest, other);
  for (; i < count; i += V::kLanes) largest = V::max(largest, load_logits<V, T>(logits, i, count));
  return V::reduce_max(largest);
}

template <class V, class T>
float exp_logits(const std::byte* logits, Index count, float largest, float scale, float* weights) {
  typename V::Floats sum = {};
  for (Index i = 0; i < count; i += V::kLanes) {
    const auto weight = exp<V>((load_logits<V, T>(logits, i, count) - largest) * scale);
    store_some<V>(weights + i, weight, count - i);
    sum += weight;
  }
  return V::reduce_sum(sum);
}

}  // namespace
}  // namespace cpu_ops
