// The two loops around a quantised microkernel, over row blocks and over panels.
#pragma once

#include "contract/formats/quantized.h"
#include "kernels/gemm/row_blocks.h"
#include "kernels/simd/prefetch.h"

namespace cpu_ops::quantized {
namespace {

// Microkernels is a struct with these static members:
//
//   kMaxRows                                           the largest MR
//   kRowMultiple                                       the rows that one instruction updates
//   nr_panels(mr)                                      NR, in panels, for that MR
//   run<MR, panels>(gemm, row, panel, prefetcher)      computes the block of C at `row` and `panel`
template <class Microkernels>
class GemmLoops {
 public:
  using Blocks = RowBlocks<Microkernels::kMaxRows, Microkernels::kRowMultiple>;

  static Index nr_panels(Index m) { return Microkernels::nr_panels(Blocks(m).rows(0)); }

  // `prefetch_steps` is how often a microkernel steps the prefetcher for each of its panels.
  static void multiply(const QuantizedGemm& gemm, Index prefetch_steps) {
    const Blocks blocks(gemm.m);
    Prefetcher ahead(gemm.next, prefetch_steps * gemm.panels * blocks.count(), gemm.a.data);
    for (Index block = 0; block < blocks.count(); ++block) {
      run_row_block<1>(gemm, blocks.first_row(block), blocks.rows(block), ahead);
    }
  }

 private:
  // This recurses until kMr equals `rows`. Panels that are left over after the last whole NR run one at a time.
  template <int kMr>
  CPU_OPS_INLINE static void run_row_block(const QuantizedGemm& gemm, Index row, Index rows, Prefetcher& ahead) {
    if constexpr (kMr < Microkernels::kMaxRows) {
      if (rows > kMr) return run_row_block<kMr + 1>(gemm, row, rows, ahead);
    }
    constexpr int kPanels = Microkernels::nr_panels(kMr);
    Index panel = 0;
    for (; panel + kPanels <= gemm.panels; panel += kPanels) {
      Microkernels::template run<kMr, kPanels>(gemm, row, panel, ahead);
    }
    for (; panel < gemm.panels; ++panel) Microkernels::template run<kMr, 1>(gemm, row, panel, ahead);
  }
};

}  // namespace
}  // namespace cpu_ops::quantized
