// The two limits that `cpu-ops bench` holds the kernels to.
#pragma once

#include "tiles/product.h"

namespace cpu_ops {
namespace {

// As many independent FMA chains as the tallest tile has, with no loads.
template <class V>
Index peak_multiply_add(Index rounds, float* sink) {
  constexpr int kChains = kTileRows<V> * V::kTilePanels[kTileRows<V> - 1] * kPanel / V::kLanes;
  const auto factor = V::broadcast(*sink);
  typename V::Floats chains[kChains];
  CPU_OPS_UNROLL
  for (int i = 0; i < kChains; ++i) chains[i] = V::broadcast(static_cast<float>(i));
  for (Index round = 0; round < rounds; ++round) {
    CPU_OPS_UNROLL
    for (int i = 0; i < kChains; ++i) chains[i] = V::fma(chains[i], factor, factor);
  }
  CPU_OPS_UNROLL
  for (int i = 1; i < kChains; ++i) chains[0] += chains[i];
  *sink = V::reduce_sum(chains[0]);
  return rounds * kChains * V::kLanes * 2;
}

// Several streams at once: with one, a core's prefetcher leaves a fifth of the bandwidth unused.
template <class V>
void peak_read(const std::byte* data, Index bytes, float* sink) {
  constexpr int kStreams = 4;
  const Index length = round_down(bytes / kStreams, kCacheLine);
  typename V::Bits seen[kStreams] = {};
  for (Index at = 0; at < length; at += kCacheLine) {
    CPU_OPS_UNROLL
    for (int s = 0; s < kStreams; ++s) seen[s] |= read<typename V::Bits>(data + s * length + at);
  }
  *sink = static_cast<float>((seen[0] | seen[1] | seen[2] | seen[3])[0]);
}

}  // namespace
}  // namespace cpu_ops
