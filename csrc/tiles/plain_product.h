// Products that read a plain weight where it lies.
//
// Packing a slice costs as much as multiplying three rows by it, so for a few rows that alone would lose to memory.
// These add up the same terms in the same order as the tile on panels, and so give the same bits.
#pragma once

#include "tiles/product.h"

namespace cpu_ops {
namespace {

template <class V, class T, int kRows>
struct PlainTile {
  using Sums = Tile<V, T, kRows, 1>;

  // For a weight stored as [depth, columns]: a strip of its rows, each a long stream, against sums that stay in L1.
  // Neighbouring panels are independent, and overlap in the pipeline. Each of `passes` prefetches its share of the
  // strip below.
  [[gnu::noinline]] static void run_strip(const Product& product, Index row, Rows<const T> strip, Index pass,
                                          Index passes) {
    const Rows<float> out = {product.sums.data + row * product.sums.stride, product.sums.stride};
    const Index columns = product.panels * kPanel;
    const bool accumulate = product.accumulate;
    float left[kRows][kPlainDepth];
    for (int r = 0; r < kRows; ++r) copy(left[r], product.left.data + (row + r) * product.left.stride, kPlainDepth);

    const Index step = ceil_div(kPanel * kBytes<T>, passes);
    auto ahead =
        bit_cast<std::uintptr_t>(strip.data) + kPlainDepth * strip.stride * kBytes<T> + pass * product.panels * step;
    for (Index n = 0; n < columns; n += kPanel, ahead += step) {
      Sums tile;
      tile.load(out.data + n, out.stride, accumulate);
      CPU_OPS_UNROLL
      for (int k = 0; k < kPlainDepth; ++k) {
        prefetch(ahead + k * strip.stride * kBytes<T>);
        tile.add_outer_product(&left[0][k], kPlainDepth, strip.data + k * strip.stride + n, 0);
      }
      tile.store(out.data + n, out.stride);
    }
  }

  // For a weight stored as [columns, depth]: squares of it are transposed in registers.
  //
  // Rows that are whole pages apart all fall into one set of L1, which holds 8 of them. So each vector of columns
  // runs kLag behind the one before, which puts it into another set.
  [[gnu::noinline]] static void run_rows(const Product& product, Index row, Rows<const T> weight,
                                         Prefetcher& prefetcher) {
    constexpr int kSide = 16 / sizeof(T);
    constexpr Index kLag = 2 * kCacheLine / sizeof(T);
    const Rows<const float> left = {product.left.data + row * product.left.stride, product.left.stride};
    const Index depth = product.depth;
    const Index lead = min(depth, (Sums::kVectors - 1) * kLag);
    Prefetcher ahead = prefetcher;
    for (Index n = 0; n < product.panels * kPanel; n += kPanel) {
      float* const out = product.sums.data + row * product.sums.stride + n;
      Sums tile;
      tile.load(out, product.sums.stride, product.accumulate);
      const auto sweep = [&](Index begin, Index end, bool at_edge) __attribute__((always_inline)) {
        for (Index step = begin; step < end; step += kSide) {
          CPU_OPS_UNROLL
          for (int i = 0; i < kSide / kUnroll<T>; ++i) ahead.step();
          CPU_OPS_UNROLL
          for (int v = 0; v < Sums::kVectors; ++v) {
            const Index k = step - v * kLag;
            if (at_edge && (k < 0 || k >= depth)) continue;
            V::for_each_column(weight.data + (n + v * V::kLanes) * weight.stride + k, weight.stride,
                               [&](int i, typename V::Floats right) __attribute__((always_inline)) {
                                 CPU_OPS_UNROLL
                                 for (int r = 0; r < kRows; ++r) {
                                   tile.sums[r][v] = V::accumulate(
                                       tile.sums[r][v], V::broadcast(left.data[r * left.stride + k + i]), right);
                                 }
                               });
          }
        }
      };
      sweep(0, lead, true);
      sweep(lead, depth, false);
      sweep(depth, depth + (Sums::kVectors - 1) * kLag, true);
      tile.store(out, product.sums.stride);
    }
    prefetcher = ahead;
  }
};

// Calls run(tile, row, pass, passes) with the tile of each pass over `rows` rows.
template <class V, class T, int kRows, class Run>
CPU_OPS_INLINE void for_each_pass(Index rows, Run run) {
  const Index passes = ceil_div(rows, kRows);
  for (Index pass = 0, row = 0; pass < passes; ++pass) {
    const Index height = ceil_div(rows - row, passes - pass);
    [&]<int... kBelow>(std::integer_sequence<int, kBelow...>) {
      ((height == kBelow + 1 ? run(PlainTile<V, T, kBelow + 1>(), row, pass, passes) : void()), ...);
    }(std::make_integer_sequence<int, kRows>());
    row += height;
  }
}

template <class V, class T>
void multiply_plain(const Product& product, const Matrix& weight) {
  const T* const data = as<T>(weight.data);
  if (weight.column_stride == 1) {
    Prefetcher ahead(product.next, product.depth / kUnroll<T> * product.panels, product.left.data);
    return for_each_pass<V, T, kTransposingRows>(product.rows, [&](auto tile, Index row, Index, Index) {
      tile.run_rows(product, row, {data, weight.row_stride}, ahead);
    });
  }
  Product strip = product;
  for (Index k = 0; k < product.depth; k += kPlainDepth, strip.left.data += kPlainDepth, strip.accumulate = true) {
    for_each_pass<V, T, min(4, kTileRows<V>)>(product.rows, [&](auto tile, Index row, Index pass, Index passes) {
      tile.run_strip(strip, row, {data + k * weight.column_stride, weight.column_stride}, pass, passes);
    });
  }
}

}  // namespace
}  // namespace cpu_ops
