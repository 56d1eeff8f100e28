// GEMMs that read B in place, without packing it. They exist for vector types that satisfy ReadsBInPlace. B is
// called the weight here, though dense attention uses them for its keys and values too.
//
// Packing a weight costs as much as multiplying it by three rows of A. With few rows, packing alone would keep a GEMM
// from running at the speed of memory. These kernels add the same products in the same order as the microkernel on
// packed panels, so they give the same bits.
#pragma once

#include "kernels/gemm/gemm.h"

namespace cpu_ops {
namespace {

template <class V, class T, int kMr>
struct InPlaceMicrokernels {
  using PackedA = typename V::PackedA;

  // For a weight that is stored as [K, N]. A strip is kInPlaceKStep of its rows, and this adds one strip's products to
  // kMr rows of C. It moves along N, so that each row of the strip is read as a sequential stream, while C stays in L1.
  // Neighbouring panels do not depend on each other, so the CPU overlaps them.
  //
  // Each of the `blocks` row blocks prefetches its share of the next strip.
  //
  // A thread has only some of the columns, so its streams are short, and reach 60% to 80% of the memory bandwidth.
  // Giving each thread whole rows would split K, which changes the bits.
  [[gnu::noinline]] static void column_major(const Gemm& gemm, Index row, Rows<const T> strip, Index block,
                                             Index blocks) {
    const Rows<float> c = {gemm.c.data + row * gemm.c.stride, gemm.c.stride};
    const Index columns = gemm.panels * kPanel;
    const bool accumulate = gemm.accumulate;
    PackedA a[kMr][kInPlaceKStep];
    for (int r = 0; r < kMr; ++r) copy(a[r], as<PackedA>(gemm.a.data) + (row + r) * gemm.a.stride, kInPlaceKStep);

    const Index step = ceil_div(kPanel * kBytes<T>, blocks);
    auto ahead = reinterpret_cast<std::uintptr_t>(strip.data) + kInPlaceKStep * strip.stride * kBytes<T> +
                 block * gemm.panels * step;
    for (Index n = 0; n < columns; n += kPanel, ahead += step) {
      BroadcastAccumulators<V, T, kMr, 1> acc;
      acc.load(c.data + n, c.stride, accumulate);
      CPU_OPS_UNROLL
      for (int k = 0; k < kInPlaceKStep; k += V::kKMultiple) {
        CPU_OPS_UNROLL
        for (int i = k; i < k + V::kKMultiple; ++i) prefetch(ahead + i * strip.stride * kBytes<T>);
        const RowMajorBlock<PackedA> a_step = {&a[0][k], kInPlaceKStep};
        const T* const b = strip.data + k * strip.stride + n;
        if constexpr (LoadsPairs<V>) {
          const auto pairs = V::load_pairs(b, strip.stride);
          CPU_OPS_UNROLL
          for (int r = 0; r < kMr; ++r) acc[r] = V::accumulate(acc[r], V::load_a(a_step.at(r, 0)), pairs);
        } else {
          acc.template add<1>(a_step, b, 0);
        }
      }
      acc.store(c.data + n, c.stride);
    }
  }

  // For a weight that is stored as [N, K], and a GEMM of exactly kMr rows. It transposes 16 bytes of kLanes weight rows
  // at a time, in registers.
  //
  // If the weight's rows are a multiple of 4096 bytes apart, all 16 of a panel map to the same set of L1, which has
  // only 8 ways. So each vector of columns runs kLag values of K behind the one before it, and reads from another set.
  [[gnu::noinline]] static void row_major(const Gemm& gemm, Rows<const T> weight) {
    using Accumulators = VectorAccumulators<V, kMr, 1>;
    constexpr int kSide = kSubvectorBytes / sizeof(T);
    constexpr Index kLag = 2 * kCacheLine / sizeof(T);
    const Rows<const PackedA> a = {as<PackedA>(gemm.a.data), gemm.a.stride};
    const Index k_size = gemm.k;
    const Index ramp_up = min(k_size, (Accumulators::kVectors - 1) * kLag);
    Prefetcher ahead(gemm.next, k_size / kKPerPrefetch<T> * gemm.panels, a.data);
    for (Index n = 0; n < gemm.panels * kPanel; n += kPanel) {
      Accumulators acc;
      acc.load(gemm.c.data + n, gemm.c.stride, gemm.accumulate);
      // Adds the products of [k, k + kSide) to vector v of every row.
      const auto add_products = [&](int v, Index k) CPU_OPS_INLINE_LAMBDA {
        const auto add_k_step = [&](int i, auto b) CPU_OPS_INLINE_LAMBDA {
          CPU_OPS_UNROLL
          for (int r = 0; r < kMr; ++r) {
            acc.sums[r][v] = V::accumulate(acc.sums[r][v], V::load_a(a.data + r * a.stride + k + i), b);
          }
        };
        const T* const rows = weight.data + (n + v * V::kLanes) * weight.stride + k;
        if constexpr (LoadsPairs<V>) {
          typename V::Bits pairs[4];
          V::load_transposed(rows, weight.stride, pairs);
          CPU_OPS_UNROLL
          for (int i = 0; i < 4; ++i) add_k_step(2 * i, pairs[i]);
        } else {
          V::for_each_column(rows, weight.stride, add_k_step);
        }
      };
      // Moves the first vector from `begin` to `end`, with the others behind it. At an edge, some are outside K.
      const auto sweep = [&](Index begin, Index end, bool at_edge) CPU_OPS_INLINE_LAMBDA {
        for (Index leading_k = begin; leading_k < end; leading_k += kSide) {
          CPU_OPS_UNROLL
          for (int i = 0; i < kSide / kKPerPrefetch<T>; ++i) ahead.step();
          CPU_OPS_UNROLL
          for (int v = 0; v < Accumulators::kVectors; ++v) {
            const Index k = leading_k - v * kLag;
            if (!at_edge || (k >= 0 && k < k_size)) add_products(v, k);
          }
        }
      };
      sweep(0, ramp_up, true);
      sweep(ramp_up, k_size, false);
      sweep(k_size, k_size + (Accumulators::kVectors - 1) * kLag, true);
      acc.store(gemm.c.data + n, gemm.c.stride);
    }
  }
};

// Turns `mr`, which is at most kMaxRows, into a template argument: it calls run(InPlaceMicrokernels<V, T, mr>()).
template <class V, class T, int kMaxRows, class Run>
CPU_OPS_INLINE void with_microkernels(Index mr, Run run) {
  if constexpr (kMaxRows > 1) {
    if (mr < kMaxRows) return with_microkernels<V, T, kMaxRows - 1>(mr, run);
  }
  run(InPlaceMicrokernels<V, T, kMaxRows>());
}

template <class V, class T>
void multiply_in_place(const Gemm& gemm, const Matrix& weight) {
  const T* const data = as<T>(weight.data);
  if (weight.column_stride == 1) {
    return with_microkernels<V, T, V::kMaxTransposingRows>(
        gemm.m, [&](auto microkernels) { microkernels.row_major(gemm, {data, weight.row_stride}); });
  }
  constexpr int kMaxRows = min(4, kMaxMr<V>);
  const RowBlocks<kMaxRows> blocks(gemm.m);
  Gemm strip = gemm;
  for (Index k = 0; k < gemm.k; k += kInPlaceKStep) {
    for (Index block = 0; block < blocks.count(); ++block) {
      with_microkernels<V, T, kMaxRows>(blocks.rows(block), [&](auto microkernels) {
        microkernels.column_major(strip, blocks.first_row(block),
                                  {data + k * weight.column_stride, weight.column_stride}, block, blocks.count());
      });
    }
    strip.a.data += kInPlaceKStep * kBytes<typename V::PackedA>;
    strip.accumulate = true;
  }
}

}  // namespace
}  // namespace cpu_ops
