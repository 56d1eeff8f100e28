// What all products on quantised weights share: their records, and the walk along their groups.
#pragma once

#include "contract/formats/quantized.h"
#include "kernels/gemm/gemm.h"

namespace cpu_ops::quantized {
namespace {

// The bytes of a panel's codes at one depth.
template <Code kCode>
inline constexpr Index kDepthBytes = kCode == Code::kInt4 ? kPanel / 2 : kPanel;

// Depths [begin, end) of one group.
struct Piece {
  Index begin;
  Index end;
  const std::byte* record;  // In the product's first panel.
  bool goes_on;             // From an earlier piece.
  bool is_last;

  [[nodiscard]] CPU_OPS_INLINE Index size() const { return end - begin; }
};

template <class Visit>
CPU_OPS_INLINE void for_each_piece(const QuantizedGemm& product, Index most, Visit visit) {
  const Layout& layout = *product.layout;
  const Index first = product.k_begin < layout.group_size ? 0 : product.k_begin / layout.group_size;
  const std::byte* record = product.b + first * layout.record_bytes;
  for (Index k = product.k_begin, start = first * layout.group_size; k < product.k_end;) {
    const Index group_end = min(layout.k, start + layout.group_size);
    const Index end = min(min(product.k_end, group_end), k + most);
    visit(Piece{k, end, record, k > start, end == group_end});
    k = end;
    if (k < group_end) continue;
    start = group_end;
    record += layout.record_bytes;
  }
}

// kLanes columns of a piece's records.
template <class V>
class Columns {
 public:
  CPU_OPS_INLINE Columns(const Layout& layout, const Piece& piece, Index panel, Index lane)
      : layout_(layout), record_(piece.record + panel * layout.panel_bytes), lane_(lane) {}

  [[nodiscard]] CPU_OPS_INLINE typename V::Floats scales() const {
    if (layout_.scale_dtype == Dtype::kBFloat16) return V::load(as<BFloat16>(record_) + lane_);
    if (layout_.scale_dtype == Dtype::kFloat16) return V::load(as<Float16>(record_) + lane_);
    return V::load(as<float>(record_) + lane_);
  }

  // The stored code that means zero.
  [[nodiscard]] CPU_OPS_INLINE typename V::Ints zeros() const {
    const auto offset = layout_.code_offset + typename V::Ints{};
    return layout_.zero_points_at == 0 ? offset : offset + V::widen_bytes(record_ + layout_.zero_points_at + lane_);
  }

  [[nodiscard]] CPU_OPS_INLINE typename V::Bits sums() const {
    return read<typename V::Bits>(as<std::int32_t>(record_ + layout_.sums_at) + lane_);
  }

 private:
  const Layout& layout_;
  const std::byte* record_;
  Index lane_;
};

template <class V>
CPU_OPS_INLINE void fold(float* sum, typename V::Floats partial, typename V::Floats scales) {
  V::store(sum, V::fma(partial, scales, V::load(sum)));
}

// The depths of a panel that one step of prefetching brings in.
template <Code kCode>
inline constexpr Index kStepDepth = Prefetcher::kStepBytes / kDepthBytes<kCode>;

// A family of tiles has kRows, kRowStep, panels(rows) and run<rows, panels>(product, row, panel, prefetcher). What is
// left over after the last whole tile runs one panel at a time.
template <class Family>
class TileRunner {
 public:
  using Passes = cpu_ops::Passes<Family::kRows, Family::kRowStep>;

  static Index tile_panels(Index rows) { return Family::panels(Passes(rows).height(0)); }

  // `steps` is how often the tiles of one pass step the prefetcher, for a panel.
  static void multiply(const QuantizedGemm& product, Index steps) {
    const Passes passes(product.m);
    Prefetcher ahead(product.next, steps * product.panels * passes.count(), product.a.data);
    for (Index pass = 0; pass < passes.count(); ++pass) {
      run<Family::kRows>(product, passes.first_row(pass), passes.height(pass), ahead);
    }
  }

 private:
  template <int kRows>
  CPU_OPS_INLINE static void run(const QuantizedGemm& product, Index row, Index rows, Prefetcher& ahead) {
    if constexpr (kRows > 1) {
      if (rows < kRows) return run<kRows - 1>(product, row, rows, ahead);
    }
    constexpr int kPanels = Family::panels(kRows);
    Index panel = 0;
    for (; panel + kPanels <= product.panels; panel += kPanels) {
      Family::template run<kRows, kPanels>(product, row, panel, ahead);
    }
    for (; panel < product.panels; ++panel) Family::template run<kRows, 1>(product, row, panel, ahead);
  }
};

}  // namespace
}  // namespace cpu_ops::quantized
