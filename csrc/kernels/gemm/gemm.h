// The float GEMM: its microkernel, and the two loops around that. Linear layers and both GEMMs of attention run on it.
//
//   for each NR columns of B                 multiply()
//     for each block of up to MR rows of A
//       for each value of K                  microkernel()
//         C[MR, NR] += A[MR, k] * B[k, NR]
//
// The loops outside these, which block for the caches and share work among threads, are in the core.
//
// A microkernel never adds across lanes and never splits K. So its shape has no effect on the bits of a result, and a
// row gets the same bits in a batch of any size.
#pragma once

#include "contract/gemm.h"
#include "kernels/gemm/accumulators.h"

namespace cpu_ops {
namespace {

// Computes `count` blocks of C that lie side by side, each of kMr rows and kPanels panels. The first is at `row` and
// `panel`. It is never inlined, so that its loop has all the registers to itself.
template <class V, class T, int kMr, int kPanels>
[[gnu::noinline]] void microkernel(const Gemm& gemm, Index row, Index panel, Index count, Prefetcher& prefetcher) {
  using Accumulators = AccumulatorsOf<V, T, kMr, kPanels>;
  constexpr int kUnrollK = Accumulators::kUnrollK;
  // An iteration is long enough to step the prefetcher at least once.
  constexpr int kBytesPerK = kPanels * kPanel * sizeof(T);
  constexpr int kIterationK = round_up(ceil_div(V::kBytesPerPrefetch, kBytesPerK), kUnrollK);
  const Rows<const std::byte> all_of_a = gemm.a;
  const Index b_stride = gemm.b.stride;
  Prefetcher ahead = prefetcher;  // A local copy stays in registers.
  for (; count > 0; --count, panel += kPanels) {
    auto a = AOrderOf<V>::template block<kMr>(all_of_a, gemm.a_k, row);
    const T* b = as<T>(gemm.b.data) + panel * b_stride;
    float* const c = gemm.c.data + row * gemm.c.stride + panel * kPanel;

    Accumulators acc;
    acc.load(c, gemm.c.stride, gemm.accumulate);
    for (Index iterations = gemm.k / kIterationK; iterations > 0; --iterations) {
      CPU_OPS_UNROLL
      for (int step = 0; step < kIterationK * kBytesPerK / V::kBytesPerPrefetch; ++step) ahead.step();
      CPU_OPS_UNROLL
      for (int k = 0; k < kIterationK; k += kUnrollK, a.advance(kUnrollK), b += kUnrollK * kPanel) {
        acc.template add<kUnrollK>(a, b, b_stride);
      }
    }
    CPU_OPS_ROLLED
    for (Index rest = gemm.k % kIterationK; rest > 0;
         rest -= V::kKMultiple, a.advance(V::kKMultiple), b += V::kKMultiple * kPanel) {
      acc.template add<V::kKMultiple>(a, b, b_stride);
    }
    acc.store(c, gemm.c.stride);
  }
  prefetcher = ahead;
}

// A microkernel for every shape that V::kNrPanels allows. Those narrower than the limit serve the last panels of B.
template <class V, class T>
class MicrokernelTable {
 public:
  using Function = void (*)(const Gemm&, Index, Index, Index, Prefetcher&);
  static constexpr int kMaxPanels = V::kNrPanels[0];

  Function by_shape[kMaxMr<V>][kMaxPanels] = {};  // [MR - 1][panels - 1]

  consteval MicrokernelTable() { fill<0>(); }

 private:
  template <int kEntry>
  consteval void fill() {
    constexpr int kMr = kEntry / kMaxPanels + 1;
    constexpr int kPanels = kEntry % kMaxPanels + 1;
    if constexpr (kMr <= kMaxMr<V>) {
      if constexpr (kPanels <= V::kNrPanels[kMr - 1]) by_shape[kMr - 1][kPanels - 1] = microkernel<V, T, kMr, kPanels>;
      fill<kEntry + 1>();
    }
  }
};

template <class V, class T>
constexpr MicrokernelTable<V, T> kMicrokernels;

template <class V>
Index nr_panels(Index m) {
  return V::kNrPanels[RowBlocksOf<V>(m).rows(0) - 1];
}

// A Prefetcher for gemm.next, which the microkernels of all row blocks step in turn.
template <class V, class T>
CPU_OPS_INLINE Prefetcher prefetcher_for(const Gemm& gemm, Index blocks) {
  const Index steps = gemm.k * kPanel * kBytes<T> / V::kBytesPerPrefetch * gemm.panels * blocks;
  return {gemm.next, steps, gemm.a.data, V::kPrefetchStreams};
}

// The loop over rows is the inner one, so that the first row block brings NR columns of B into L1, and the others find
// them there. If there is only one row block, one call of the microkernel does all the columns that fill its NR.
template <class V, class T>
void multiply(const Gemm& gemm) {
  if (gemm.m == 0 || gemm.panels == 0) return;
  const RowBlocksOf<V> blocks(gemm.m);
  const Index max_panels = V::kNrPanels[blocks.rows(0) - 1];
  Prefetcher ahead = prefetcher_for<V, T>(gemm, blocks.count());

  for (Index panel = 0; panel < gemm.panels;) {
    const Index panels = min(max_panels, gemm.panels - panel);
    const Index count = blocks.count() == 1 ? (gemm.panels - panel) / panels : 1;
    for (Index block = 0; block < blocks.count(); ++block) {
      kMicrokernels<V, T>.by_shape[blocks.rows(block) - 1][panels - 1](gemm, blocks.first_row(block), panel, count,
                                                                       ahead);
    }
    panel += count * panels;
  }
}

}  // namespace
}  // namespace cpu_ops
