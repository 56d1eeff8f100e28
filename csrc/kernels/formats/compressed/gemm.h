// The GEMM on a compressed weight.
//
// The microkernel decompresses one unit (kUnitK values of K) of each of its panels into L1. It multiplies those as it
// would packed panels, so the result is exactly that of the uncompressed weight.
//
// A unit is so small that the CPU overlaps its shuffles and stores with the multiplications, and the stream from memory
// never pauses. Keeping the unit in registers instead is no faster.
//
// Decompressing costs most at 6 to 8 rows, where arithmetic and memory are both near their limits, so neither hides it.
#pragma once

#include "kernels/formats/compressed/decompress.h"
#include "kernels/gemm/gemm.h"

namespace cpu_ops::compressed {
namespace {

// Computes the last kMr rows of `gemm`, from the panels that start `panel` panels after the cursor's first.
//
// If the GEMM has more rows, this leaves the whole decompressed panels in the scratch memory at `b`, for the ordinary
// microkernel. If not, each unit overwrites the one before it, so that the scratch takes up little of L1.
template <class V, int kMr, int kPanels>
[[gnu::noinline]] void decompressing_microkernel(const Gemm& gemm, const Cursor& cursor, Index panel, BFloat16* b,
                                                 Prefetcher& prefetcher) {
  using Accumulators = AccumulatorsOf<V, BFloat16, kMr, kPanels>;
  constexpr int kPrefetchSteps = ceil_div(kPanels * kUnitElements * kBytes<BFloat16>, V::kBytesPerPrefetch);
  const Index row = gemm.m - kMr;
  const Index b_stride = gemm.b.stride;
  const Index b_step = row > 0 ? kUnitElements : 0;
  auto a = AOrderOf<V>::template block<kMr>(gemm.a, gemm.a_k, row);
  float* const c = gemm.c.data + row * gemm.c.stride;

  Prefetcher ahead = prefetcher;  // A local copy stays in registers.
  Decompressor<V, kPanels> decompressor(cursor, panel);
  Accumulators acc;
  acc.load(c, gemm.c.stride, gemm.accumulate);
  for (Index units = gemm.k / kUnitK; units > 0; --units, b += b_step) {
    decompressor.step({b, b_stride});
    CPU_OPS_UNROLL
    for (int step = 0; step < kPrefetchSteps; ++step) ahead.step();
    CPU_OPS_UNROLL
    for (int k = 0; k < kUnitK; k += Accumulators::kUnrollK, a.advance(Accumulators::kUnrollK)) {
      acc.template add<Accumulators::kUnrollK>(a, b + k * kPanel, b_stride);
    }
  }
  if (gemm.k % kUnitK > 0) decompressor.step({b, b_stride});
  CPU_OPS_ROLLED
  for (Index k = 0; k < gemm.k % kUnitK; k += V::kKMultiple, a.advance(V::kKMultiple)) {
    acc.template add<V::kKMultiple>(a, b + k * kPanel, b_stride);
  }
  acc.store(c, gemm.c.stride);
  prefetcher = ahead;
}

// For each NR columns, the last row block decompresses them, and the other blocks reuse the result, to which gemm.b
// points. The last block is the shortest, so it has the most registers to spare for that. This function first recurses
// until kMr is its size.
//
// To limit the size of the code, each MR has only two decompressing microkernels: the widest, and one of a single
// panel. The narrow one takes the panels that are left over, or all panels if the other row blocks cannot be as wide.
template <class V, int kMr = kMaxMr<V>>
CPU_OPS_INLINE void multiply_row_blocks(const Gemm& gemm, const Cursor& cursor, BFloat16* scratch,
                                        const RowBlocksOf<V>& blocks, Prefetcher& ahead) {
  const Index last = blocks.count() - 1;
  if constexpr (kMr > 1) {
    if (blocks.rows(last) < kMr) return multiply_row_blocks<V, kMr - 1>(gemm, cursor, scratch, blocks, ahead);
  }
  constexpr int kPanels = V::kNrPanels[kMr - 1];
  const bool suits_all_blocks = kPanels <= V::kNrPanels[blocks.rows(0) - 1];
  Gemm part = gemm;
  for (Index panel = 0; panel < gemm.panels; panel += part.panels) {
    part.c.data = gemm.c.data + panel * kPanel;
    part.panels = suits_all_blocks && panel + kPanels <= gemm.panels ? kPanels : 1;
    (part.panels == 1 ? decompressing_microkernel<V, kMr, 1>
                      : decompressing_microkernel<V, kMr, kPanels>)(part, cursor, panel, scratch, ahead);
    for (Index block = 0; block < last; ++block) {
      const auto microkernel = kMicrokernels<V, BFloat16>.by_shape[blocks.rows(block) - 1][part.panels - 1];
      microkernel(part, blocks.first_row(block), /*panel=*/0, /*count=*/1, ahead);
    }
  }
}

template <class V>
void multiply_compressed(const Gemm& gemm, const Cursor& cursor, std::byte* scratch) {
  const RowBlocksOf<V> blocks(gemm.m);
  Prefetcher ahead = prefetcher_for<V, BFloat16>(gemm, blocks.count());
  multiply_row_blocks<V>(gemm, cursor, as<BFloat16>(scratch), blocks, ahead);
}

}  // namespace
}  // namespace cpu_ops::compressed
