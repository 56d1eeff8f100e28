// What the two families of int8 microkernels share: their shapes, and where their operands are.
#pragma once

#include "kernels/formats/quantized/int8_accumulators.h"

namespace cpu_ops::quantized {
namespace {

// With a member run(), a struct that derives from this one is the Microkernels of GemmLoops. V::kInt8NrPanels gives the
// shapes, as kNrPanels does for float microkernels.
template <class V, Code kCode>
struct Int8Shapes {
  static constexpr int kBits = kCode == Code::kInt4 ? 4 : 8;
  static constexpr int kMaxRows = sizeof V::kInt8NrPanels / sizeof V::kInt8NrPanels[0];
  static constexpr int kRowMultiple = V::kRowMultiple;
  static constexpr int nr_panels(Index mr) { return V::kInt8NrPanels[mr - 1]; }

  // They may be narrower than a panel. A microkernel then takes the panel's columns in several passes.
  template <int kMr, int kPanels>
  using Accumulators = Int8AccumulatorsOf<V, kBits, kMr, kPanels>;

  using Operands = Accumulators<1, 1>;  // For the members of Int8Operands.
  using PackedA = typename Operands::PackedA;
  using Blocks = RowBlocks<kMaxRows, kRowMultiple>;
  using Order = AOrder<PackedA, Operands::kAStep, Blocks>;

  // The kKPerPrefetch of the microkernel for `mr` rows.
  template <int kMr = 1>
  static constexpr Index k_per_prefetch(Index mr) {
    if constexpr (kMr < kMaxRows) {
      if (mr > kMr) return k_per_prefetch<kMr + 1>(mr);
    }
    return Accumulators<kMr, nr_panels(kMr)>::kKPerPrefetch;
  }

  // The kMr rows of A from `row` on, as bytes, at k_begin.
  template <int kMr>
  CPU_OPS_INLINE static auto first_a(const QuantizedGemm& gemm, Index row) {
    using Bytes = AOrder<std::byte, Operands::kAStep, Blocks>;
    return Bytes::template block<kMr>({gemm.a.data, gemm.a.stride * kBytes<PackedA>}, gemm.a_k, row);
  }

  // The codes at k_begin, from `column` of `panel` on. That column must start a strip.
  CPU_OPS_INLINE static Rows<const std::byte> first_codes(const QuantizedGemm& gemm, Index panel, Index column) {
    constexpr Index kColumnBytes = Operands::kCodeOrder.unit_k * kBits / 8;
    const Layout& layout = *gemm.layout;
    const Index in_panel = layout.codes_at + gemm.k_begin * kBytesPerK<kCode> + column * kColumnBytes;
    return {gemm.b + panel * layout.panel_bytes + in_panel, layout.panel_bytes};
  }

  // Adds the products of Sums::kUnrollK values of K, and moves `a` and `b` past them.
  template <class Sums, class Block>
  CPU_OPS_INLINE static void step(Sums& acc, Block& a, Rows<const std::byte>& b, Prefetcher& ahead) {
    acc.add(a, b, ahead);
    a.advance(Sums::kUnrollK * kBytes<PackedA>);
    b.data += Sums::kUnrollK * kBytesPerK<kCode>;
  }
};

}  // namespace
}  // namespace cpu_ops::quantized
