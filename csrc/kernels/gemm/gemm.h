// The product, which does the arithmetic of linear layers and of both halves of attention.
//
// No tile adds across columns or splits the depth, so a tile's shape has no bearing on the bits of a result.
#pragma once

#include "contract/gemm.h"
#include "kernels/gemm/accumulators.h"

namespace cpu_ops {
namespace {

// Computes `count` tiles side by side, from `row` and `panel` of the product on.
template <class V, class T, int kRows, int kPanels>
[[gnu::noinline]] void run_tiles(const Gemm& product, Index row, Index panel, Index count, Prefetcher& prefetcher) {
  using Sums = SumsOf<V, T, kRows, kPanels>;
  constexpr int kRound = Sums::kRound;
  const Index left_stride = product.a.stride;
  const Index right_stride = product.b.stride;
  Prefetcher ahead = prefetcher;
  for (; count > 0; --count, panel += kPanels) {
    const auto* left = as<typename V::Left>(product.a.data) + row * left_stride;
    const T* right = as<T>(product.b.data) + panel * right_stride;
    float* const out = product.c.data + row * product.c.stride + panel * kPanel;

    Sums sums;
    sums.load(out, product.c.stride, product.accumulate);
    for (Index rounds = product.k / kRound; rounds > 0; --rounds, left += kRound, right += kRound * kPanel) {
      CPU_OPS_UNROLL
      for (int step = 0; step < kPanels * kRound / kPrefetchDepth<T>; ++step) ahead.step();
      sums.template add<kRound>(left, left_stride, right, right_stride);
    }
    CPU_OPS_ROLLED
    for (Index rest = product.k % kRound; rest > 0; rest -= V::kPack, left += V::kPack, right += V::kPack * kPanel) {
      sums.template add<V::kPack>(left, left_stride, right, right_stride);
    }
    sums.store(out, product.c.stride);
  }
  prefetcher = ahead;
}

// Every tile that the ISA has room for, by rows and panels.
template <class V, class T>
struct TileTable {
  using Function = void (*)(const Gemm&, Index, Index, Index, Prefetcher&);
  static constexpr int kWidest = V::kTilePanels[0];

  Function tiles[kTileRows<V>][kWidest] = {};

  consteval TileTable() { fill<0>(); }

 private:
  template <int kEntry>
  consteval void fill() {
    constexpr int kRows = kEntry / kWidest + 1;
    constexpr int kPanels = kEntry % kWidest + 1;
    if constexpr (kRows <= kTileRows<V>) {
      if constexpr (kPanels <= V::kTilePanels[kRows - 1])
        tiles[kRows - 1][kPanels - 1] = run_tiles<V, T, kRows, kPanels>;
      fill<kEntry + 1>();
    }
  }
};

template <class V, class T>
constexpr TileTable<V, T> kTiles;

// Rows split evenly over the fewest passes of at most kMost. So 8 rows run as 4 + 4 and never as 6 + 2: a short
// tile has too few sums in flight to hide the latency of an FMA.
template <int kMost, int kStep = 1>
class Passes {
 public:
  CPU_OPS_INLINE explicit Passes(Index rows)
      : rows_(rows),
        count_(ceil_div(rows, kMost)),
        steps_(ceil_div(rows, kStep) / count_),
        taller_(ceil_div(rows, kStep) % count_) {}

  [[nodiscard]] CPU_OPS_INLINE Index count() const { return count_; }
  [[nodiscard]] CPU_OPS_INLINE Index first_row(Index pass) const {
    return min(rows_, (pass * steps_ + min(pass, taller_)) * kStep);
  }

  // No pass is taller than the one before.
  [[nodiscard]] CPU_OPS_INLINE Index height(Index pass) const { return first_row(pass + 1) - first_row(pass); }

 private:
  Index rows_;
  Index count_;
  Index steps_;
  Index taller_;
};

template <class V>
using TilePasses = Passes<kTileRows<V>, V::kRowStep>;

template <class V>
Index tile_panels(Index rows) {
  return V::kTilePanels[TilePasses<V>(rows).height(0) - 1];
}

// All passes over a panel follow each other, so only the first finds it outside L1.
template <class V, class T>
void multiply(const Gemm& product) {
  if (product.m == 0 || product.panels == 0) return;
  const TilePasses<V> passes(product.m);
  const Index width = V::kTilePanels[passes.height(0) - 1];
  Prefetcher ahead(product.next, product.k / kPrefetchDepth<T> * product.panels * passes.count(), product.a.data,
                   V::kPrefetchStreams);

  for (Index panel = 0; panel < product.panels;) {
    const Index panels = min(width, product.panels - panel);
    const Index count = passes.count() == 1 ? (product.panels - panel) / panels : 1;
    for (Index pass = 0; pass < passes.count(); ++pass) {
      kTiles<V, T>.tiles[passes.height(pass) - 1][panels - 1](product, passes.first_row(pass), panel, count, ahead);
    }
    panel += count * panels;
  }
}

}  // namespace
}  // namespace cpu_ops
