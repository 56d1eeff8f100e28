// The two limits that `cpu-ops bench` holds the kernels to.
#pragma once

#include "kernels/gemm/accumulators.h"

namespace cpu_ops {
namespace {

// As many independent chains of FMAs as the tallest tile has, with no loads. Dot and matrix instructions want their
// operands in a tile's own order, so for those it is that tile itself, on operands that stay in L1.
template <class V, class T>
Index peak_multiply_add(Index rounds, float* sink) {
  constexpr int kRows = kTileRows<V>;
  constexpr int kPanels = V::kTilePanels[kRows - 1];
  constexpr int kSums = kRows * kPanels * kPanel;
  if constexpr (V::kPack == 1 && !HasOwnSums<V>) {
    constexpr int kChains = kSums / V::kLanes;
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
    return rounds * kSums * 2;
  } else {
    using Sums = SumsOf<V, T, kRows, kPanels>;
    constexpr int kRound = Sums::kRound;
    typename V::Left left[kRows * kRound] = {};
    T right[kPanels * kRound * kPanel] = {};
    float out[kSums];
    Sums sums;
    sums.load(out, kPanels * kPanel, false);
    for (Index round = 0; round < rounds; ++round) {
      asm volatile("" : "+m"(left), "+m"(right));  // The compiler must take them for new ones.
      sums.template add<kRound>(left, kRound, right, kRound * kPanel);
    }
    sums.store(out, kPanels * kPanel);
    for (const float sum : out) *sink += sum;
    return rounds * kRound * kSums * 2;
  }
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
