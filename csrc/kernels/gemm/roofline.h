// Loops that measure the machine's peak arithmetic and memory bandwidth. `cpu-ops bench` compares kernels with them.
#pragma once

#include "kernels/gemm/accumulators.h"

namespace cpu_ops {
namespace {

// On an ISA that multiplies with FMA, this runs one chain of FMAs for each accumulator of the largest microkernel, with
// no loads. Dot product and matrix instructions need their operands in a particular order, so for those it runs that
// microkernel's own inner loop, on operands that stay in L1.
template <class V, class T>
Index peak_multiply_add(Index rounds, float* sink) {
  constexpr int kMr = kMaxMr<V>;
  constexpr int kPanels = V::kNrPanels[kMr - 1];
  constexpr int kElements = kMr * kPanels * kPanel;
  if constexpr (V::kKMultiple == 1 && V::kRowMultiple == 1) {
    constexpr int kChains = kElements / V::kLanes;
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
    return rounds * kElements * 2;
  } else {
    using Accumulators = AccumulatorsOf<V, T, kMr, kPanels>;
    constexpr int kUnrollK = Accumulators::kUnrollK;
    typename V::PackedA a[kMr * kUnrollK] = {};
    const auto block = AOrderOf<V>::template block<kMr>({as_bytes(a), kUnrollK}, 0, 0);
    T b[kPanels * kUnrollK * kPanel] = {};
    float c[kElements];
    Accumulators acc;
    acc.load(c, kPanels * kPanel, false);
    for (Index round = 0; round < rounds; ++round) {
      asm volatile("" : "+m"(a), "+m"(b));  // Makes the compiler load the operands again in every round.
      acc.template add<kUnrollK>(block, b, kUnrollK * kPanel);
    }
    acc.store(c, kPanels * kPanel);
    for (const float sum : c) *sink += sum;
    return rounds * kUnrollK * kElements * 2;
  }
}

// Reads one vector from each cache line. It reads several streams at once, because with a single one the hardware
// prefetcher leaves a fifth of the bandwidth unused.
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
