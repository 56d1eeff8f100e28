// Products on compressed bfloat16. contract/formats/compressed.h has the format.
//
// A tile expands one unit of each of its panels into L1, and multiplies that as it would plain panels: so the bits are
// the same. At so fine a grain, shuffles and stores run beside the multiplies, and the stream from memory never pauses.
#pragma once

#include "contract/formats/compressed.h"
#include "kernels/gemm/gemm.h"

namespace cpu_ops::compressed {
namespace {

template <class V, int kPanels>
class Expander {
 public:
  CPU_OPS_INLINE Expander(const Cursor& slice, Index panel)
      : table_(V::load_lines(slice.table, 0)),
        first_panel_(slice.first_panel + panel),
        from_(slice.band + (slice.first_unit * kBandPanels + first_panel_) * kUnitBytes),
        unit_(slice.first_unit),
        miss_(slice.outliers),
        misses_end_(slice.outliers_end) {}

  // Expands the next unit of each panel.
  CPU_OPS_INLINE void step(Rows<BFloat16> to) {
    CPU_OPS_UNROLL
    for (int p = 0; p < kPanels; ++p) expand_unit(from_ + p * kUnitBytes, to.data + p * to.stride);
    if (unit_ >= unit_with_a_miss_) [[unlikely]]
      mend(to);
    from_ += kBandPanels * kUnitBytes;
    ++unit_;
  }

 private:
  using Bits = typename V::Bits;
  static constexpr int kWidth = sizeof(Bits);

  CPU_OPS_INLINE void expand_unit(const std::byte* in, BFloat16* out) const {
    CPU_OPS_UNROLL
    for (int i = 0; i < kUnitElements / 2; i += kWidth) {
      const auto indices = read<Bits>(in + kUnitElements + i);
      CPU_OPS_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int at = 2 * i + half * kWidth;
        const Bits high = V::look_up(table_, indices >> 4 * half & 0x0f0f0f0f);
        const auto low = read<Bits>(in + at);
        write(out + at, zip<1, false>(low, high));
        write(out + at + kWidth / 2, zip<1, true>(low, high));
      }
    }
  }

  // Nobody has checked the list, so whatever it holds, this stays inside the units.
  CPU_OPS_INLINE void mend(Rows<BFloat16> to) {
    for (; miss_ < misses_end_; ++miss_) {
      const Index place = *miss_ >> 8;
      unit_with_a_miss_ = place / (kBandPanels * kUnitElements);
      if (unit_with_a_miss_ > unit_) return;
      if (const Index p = place / kUnitElements % kBandPanels - first_panel_; p >= 0 && p < kPanels) {
        as_writable_bytes(to.data + p * to.stride + place % kUnitElements)[1] = static_cast<std::byte>(*miss_);
      }
    }
    unit_with_a_miss_ = INT64_MAX;
  }

  Bits table_;
  Index first_panel_;
  const std::byte* from_;
  Index unit_;
  Index unit_with_a_miss_ = 0;
  const Outlier* miss_;
  const Outlier* misses_end_;
};

template <class V>
void expand(const Cursor& slice, Index units, std::byte* panel) {
  Expander<V, 1> expander(slice, 0);
  for (Index unit = 0; unit < units; ++unit) expander.step({as<BFloat16>(panel) + unit * kUnitElements, 0});
}

// A pass over the product's last rows. If there are others it leaves the panels in `right`, for their passes.
template <class V, int kRows, int kPanels>
[[gnu::noinline]] void run_expanding_tile(const Gemm& product, const Cursor& slice, Index panel, BFloat16* right,
                                          Prefetcher& prefetcher) {
  using Sums = SumsOf<V, BFloat16, kRows, kPanels>;
  const Index row = product.m - kRows;
  const Index left_stride = product.a.stride;
  const Index right_stride = product.b.stride;
  const Index right_step = row > 0 ? kUnitElements : 0;
  const auto* left = as<typename V::Left>(product.a.data) + row * left_stride;
  float* const out = product.c.data + row * product.c.stride;

  Prefetcher ahead = prefetcher;
  Expander<V, kPanels> expander(slice, panel);
  Sums sums;
  sums.load(out, product.c.stride, product.accumulate);
  for (Index units = product.k / kUnitK; units > 0; --units, left += kUnitK, right += right_step) {
    expander.step({right, right_stride});
    CPU_OPS_UNROLL
    for (int step = 0; step < kPanels * kUnitK / kPrefetchDepth<BFloat16>; ++step) ahead.step();
    CPU_OPS_UNROLL
    for (int k = 0; k < kUnitK; k += Sums::kRound) {
      sums.template add<Sums::kRound>(left + k, left_stride, right + k * kPanel, right_stride);
    }
  }
  if (product.k % kUnitK > 0) expander.step({right, right_stride});
  CPU_OPS_ROLLED
  for (Index k = 0; k < product.k % kUnitK; k += V::kPack) {
    sums.template add<V::kPack>(left + k, left_stride, right + k * kPanel, right_stride);
  }
  sums.store(out, product.c.stride);
  prefetcher = ahead;
}

// Where a slice is narrower than the tile, its panels go one at a time.
template <class V, int kRows = kTileRows<V>>
CPU_OPS_INLINE void multiply_compressed(const Gemm& product, const Cursor& slice, BFloat16* room,
                                        const TilePasses<V>& passes, Prefetcher& ahead) {
  const Index last = passes.count() - 1;
  if constexpr (kRows > 1) {
    if (passes.height(last) < kRows) return multiply_compressed<V, kRows - 1>(product, slice, room, passes, ahead);
  }
  constexpr int kPanels = V::kTilePanels[kRows - 1];
  const bool is_wide = kPanels <= V::kTilePanels[passes.height(0) - 1];
  Gemm part = product;
  for (Index panel = 0; panel < product.panels; panel += part.panels) {
    part.c.data = product.c.data + panel * kPanel;
    part.panels = is_wide && panel + kPanels <= product.panels ? kPanels : 1;
    (part.panels == 1 ? run_expanding_tile<V, kRows, 1> : run_expanding_tile<V, kRows, kPanels>)(part, slice, panel,
                                                                                                 room, ahead);
    for (Index pass = 0; pass < last; ++pass) {
      kTiles<V, BFloat16>.tiles[passes.height(pass) - 1][part.panels - 1](part, passes.first_row(pass), 0, 1, ahead);
    }
  }
}

template <class V>
void multiply_compressed(const Gemm& product, const Cursor& slice, std::byte* room) {
  const TilePasses<V> passes(product.m);
  Prefetcher ahead(product.next, product.k / kPrefetchDepth<BFloat16> * product.panels * passes.count(), product.a.data,
                   V::kPrefetchStreams);
  multiply_compressed<V>(product, slice, as<BFloat16>(room), passes, ahead);
}

}  // namespace
}  // namespace cpu_ops::compressed
