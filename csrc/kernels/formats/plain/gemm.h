// Products that read a plain weight where it lies, for ISAs that multiply one depth at a time.
//
// Packing a slice costs as much as multiplying three rows by it, so for a few rows that alone would lose to memory.
// These add up the same terms in the same order as the tiles on panels, and so give the same bits.
#pragma once

#include "contract/formats/plain.h"
#include "kernels/gemm/gemm.h"

namespace cpu_ops::plain {
namespace {

template <class V, class T, int kRows>
struct PlainTile {
  // For a weight stored as [depth, columns]: a strip of its rows, each a long stream, against sums that stay in L1.
  // Neighbouring panels are independent, and overlap in the pipeline. Each of `passes` prefetches its share of the
  // strip below.
  [[gnu::noinline]] static void run_strip(const Gemm& product, Index row, Rows<const T> strip, Index pass,
                                          Index passes) {
    const Rows<float> out = {product.c.data + row * product.c.stride, product.c.stride};
    const Index columns = product.panels * kPanel;
    const bool accumulate = product.accumulate;
    float left[kRows][kInPlaceKStep];
    for (int r = 0; r < kRows; ++r)
      copy(left[r], as<float>(product.a.data) + (row + r) * product.a.stride, kInPlaceKStep);

    const Index step = ceil_div(kPanel * kBytes<T>, passes);
    auto ahead = reinterpret_cast<std::uintptr_t>(strip.data) + kInPlaceKStep * strip.stride * kBytes<T> +
                 pass * product.panels * step;
    for (Index n = 0; n < columns; n += kPanel, ahead += step) {
      OuterSums<V, T, kRows, 1> tile;
      tile.load(out.data + n, out.stride, accumulate);
      CPU_OPS_UNROLL
      for (int k = 0; k < kInPlaceKStep; ++k) {
        prefetch(ahead + k * strip.stride * kBytes<T>);
        tile.template add<1>(&left[0][k], kInPlaceKStep, strip.data + k * strip.stride + n, 0);
      }
      tile.store(out.data + n, out.stride);
    }
  }

  // For a weight stored as [columns, depth]: squares of it are transposed in registers.
  //
  // Rows that are whole pages apart all fall into one set of L1, which holds 8 of them. So each vector of columns
  // runs kLag behind the one before, which puts it into another set.
  [[gnu::noinline]] static void run_rows(const Gemm& product, Rows<const T> weight) {
    using Sums = VectorSums<V, kRows, 1>;
    constexpr int kSide = kLineBytes / sizeof(T);
    constexpr Index kLag = 2 * kCacheLine / sizeof(T);
    const Rows<const float> left = {as<float>(product.a.data), product.a.stride};
    const Index depth = product.k;
    const Index lead = min(depth, (Sums::kVectors - 1) * kLag);
    Prefetcher ahead(product.next, depth / kPrefetchDepth<T> * product.panels, left.data);
    for (Index n = 0; n < product.panels * kPanel; n += kPanel) {
      Sums tile;
      tile.load(product.c.data + n, product.c.stride, product.accumulate);
      const auto add_square = [&](int v, Index k) CPU_OPS_INLINE_LAMBDA {
        const auto add_column = [&](int i, typename V::Floats right) CPU_OPS_INLINE_LAMBDA {
          CPU_OPS_UNROLL
          for (int r = 0; r < kRows; ++r) {
            tile.sums[r][v] = V::accumulate(tile.sums[r][v], V::load_left(left.data + r * left.stride + k + i), right);
          }
        };
        V::for_each_column(weight.data + (n + v * V::kLanes) * weight.stride + k, weight.stride, add_column);
      };
      const auto sweep = [&](Index begin, Index end, bool at_edge) CPU_OPS_INLINE_LAMBDA {
        for (Index step = begin; step < end; step += kSide) {
          CPU_OPS_UNROLL
          for (int i = 0; i < kSide / kPrefetchDepth<T>; ++i) ahead.step();
          CPU_OPS_UNROLL
          for (int v = 0; v < Sums::kVectors; ++v) {
            const Index k = step - v * kLag;
            if (!at_edge || (k >= 0 && k < depth)) add_square(v, k);
          }
        }
      };
      sweep(0, lead, true);
      sweep(lead, depth, false);
      sweep(depth, depth + (Sums::kVectors - 1) * kLag, true);
      tile.store(product.c.data + n, product.c.stride);
    }
  }
};

// Calls run(tile) with the tile of `rows` rows, which are at most kMost.
template <class V, class T, int kMost, class Run>
CPU_OPS_INLINE void with_plain_tile(Index rows, Run run) {
  if constexpr (kMost > 1) {
    if (rows < kMost) return with_plain_tile<V, T, kMost - 1>(rows, run);
  }
  run(PlainTile<V, T, kMost>());
}

template <class V, class T>
void multiply_plain(const Gemm& product, const Matrix& weight) {
  const T* const data = as<T>(weight.data);
  if (weight.column_stride == 1) {
    return with_plain_tile<V, T, kMaxTransposingRows>(
        product.m, [&](auto tile) { tile.run_rows(product, {data, weight.row_stride}); });
  }
  constexpr int kMost = min(4, kTileRows<V>);
  const Passes<kMost> passes(product.m);
  Gemm strip = product;
  for (Index k = 0; k < product.k; k += kInPlaceKStep) {
    for (Index pass = 0; pass < passes.count(); ++pass) {
      with_plain_tile<V, T, kMost>(passes.height(pass), [&](auto tile) {
        tile.run_strip(strip, passes.first_row(pass), {data + k * weight.column_stride, weight.column_stride}, pass,
                       passes.count());
      });
    }
    strip.a.data += kInPlaceKStep * kBytes<float>;
    strip.accumulate = true;
  }
}

}  // namespace
}  // namespace cpu_ops::plain
