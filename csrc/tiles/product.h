// The outer-product tile, which does the arithmetic of linear layers and of both products of attention.
//
// A panel is [depth][kPanel]. Columns lie in lanes, so there is no sum across lanes, and a tile's shape has
// no bearing on the bits of a result. The ISA gives the shapes: V::kTilePanels[rows - 1] is the width of its
// tile.
#pragma once

#include "contract/linear.h"
#include "tiles/prefetch.h"
#include "tiles/vector.h"

namespace cpu_ops {
namespace {

template <class V>
inline constexpr int kTileRows = sizeof V::kTilePanels / sizeof V::kTilePanels[0];

// A round of a tile's loop takes as much of each panel as a step of prefetching brings in.
template <class T>
inline constexpr int kUnroll = Prefetcher::kStepBytes / (kPanel * sizeof(T));

template <class V, class T, int kRows, int kPanels>
struct Tile {
  using Floats = typename V::Floats;
  static constexpr int kPerPanel = kPanel / V::kLanes;
  static constexpr int kVectors = kPanels * kPerPanel;

  Floats sums[kRows][kVectors];

  // Of the two operands, the one with fewer vectors stays in registers while the other streams past it.
  CPU_OPS_INLINE void add_outer_product(const float* left, Index left_stride, const T* right, Index stride) {
    const auto load_left = [&](int r) { return V::broadcast(left[r * left_stride]); };
    const auto load_right = [&](int v) {
      const T* const from = right + v / kPerPanel * stride + v % kPerPanel * V::kLanes;
      if constexpr (requires {
                      V::load_lean(from);
                      requires kRows* kVectors >= V::kLeanFromSums;
                    }) {
        return V::load_lean(from);
      } else {
        return V::load(from);
      }
    };
    if constexpr (kRows >= kVectors) {
      Floats held[kVectors];
      CPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) held[v] = load_right(v);
      CPU_OPS_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats passing = load_left(r);
        CPU_OPS_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = V::accumulate(sums[r][v], passing, held[v]);
      }
    } else {
      Floats held[kRows];
      CPU_OPS_UNROLL
      for (int r = 0; r < kRows; ++r) held[r] = load_left(r);
      CPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats passing = load_right(v);
        CPU_OPS_UNROLL
        for (int r = 0; r < kRows; ++r) sums[r][v] = V::accumulate(sums[r][v], held[r], passing);
      }
    }
  }

  CPU_OPS_INLINE void load(const float* from, Index stride, bool accumulate) {
    CPU_OPS_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = Floats{};
    if (!accumulate) return;
    CPU_OPS_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i / kVectors][i % kVectors] = V::load(from + i / kVectors * stride + i % kVectors * V::kLanes);
    }
  }

  CPU_OPS_INLINE void store(float* to, Index stride) const {
    CPU_OPS_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      V::store(to + i / kVectors * stride + i % kVectors * V::kLanes, sums[i / kVectors][i % kVectors]);
    }
  }

  // Computes `count` tiles side by side, from `row` and `panel` of the product on.
  [[gnu::noinline]] static void run(const Product& product, Index row, Index panel, Index count,
                                    Prefetcher& prefetcher) {
    const Index left_stride = product.left.stride;
    const Index right_stride = product.right.stride;
    Prefetcher ahead = prefetcher;
    for (; count > 0; --count, panel += kPanels) {
      const float* left = product.left.data + row * left_stride;
      const T* right = as<T>(product.right.data) + panel * right_stride;
      float* const out = product.sums.data + row * product.sums.stride + panel * kPanel;

      Tile tile;
      tile.load(out, product.sums.stride, product.accumulate);
      for (Index rounds = product.depth / kUnroll<T>; rounds > 0; --rounds) {
        CPU_OPS_UNROLL
        for (int p = 0; p < kPanels; ++p) ahead.step();
        CPU_OPS_UNROLL
        for (int k = 0; k < kUnroll<T>; ++k, ++left, right += kPanel) {
          tile.add_outer_product(left, left_stride, right, right_stride);
        }
      }
      CPU_OPS_ROLLED
      for (Index rest = product.depth % kUnroll<T>; rest > 0; --rest, ++left, right += kPanel) {
        tile.add_outer_product(left, left_stride, right, right_stride);
      }
      tile.store(out, product.sums.stride);
    }
    prefetcher = ahead;
  }
};

// Every tile that the ISA has room for, by rows and panels.
template <class V, class T>
struct TileTable {
  using Function = void (*)(const Product&, Index, Index, Index, Prefetcher&);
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
        tiles[kRows - 1][kPanels - 1] = Tile<V, T, kRows, kPanels>::run;
      fill<kEntry + 1>();
    }
  }
};

// Rows are split evenly over the fewest passes, so 8 rows run as 4 + 4 and never as 6 + 2: a short tile has
// too few sums in flight to hide the latency of an FMA.
template <class V>
Index tile_panels(Index rows) {
  return V::kTilePanels[ceil_div(rows, ceil_div(rows, kTileRows<V>)) - 1];
}

// All passes over a panel follow each other, so only the first finds it outside L1.
template <class V, class T>
void multiply(const Product& product) {
  static constexpr TileTable<V, T> kTable;
  if (product.rows == 0 || product.panels == 0) return;
  const Index passes = ceil_div(product.rows, kTileRows<V>);
  const Index height = product.rows / passes;
  const Index taller = product.rows % passes;
  const Index width = V::kTilePanels[height - (taller == 0 ? 1 : 0)];

  Prefetcher ahead(product.next, product.depth / kUnroll<T> * product.panels * passes, product.left.data);

  for (Index panel = 0; panel < product.panels;) {
    const Index panels = min(width, product.panels - panel);
    const Index count = passes == 1 ? (product.panels - panel) / panels : 1;
    for (Index pass = 0, row = 0; pass < passes; ++pass) {
      const Index rows = height + (pass < taller ? 1 : 0);
      kTable.tiles[rows - 1][panels - 1](product, row, panel, count, ahead);
      row += rows;
    }
    panel += count * panels;
  }
}

}  // namespace
}  // namespace cpu_ops
