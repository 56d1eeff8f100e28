// The GEMM of float activations and a quantised weight, such as W4A16 and W8A16.
//
// It has two paths. With few rows, a microkernel dequantises B in registers, just before it multiplies. With more rows
// that work would be repeated for each row block, so B is dequantised once into a buffer in L1, and the float GEMM runs
// on that. Both paths add the same products in the same order, so they give the same bits.
#pragma once

#include "kernels/formats/quantized/dequantize.h"
#include "kernels/formats/quantized/gemm_loops.h"
#include "kernels/gemm/gemm.h"

namespace cpu_ops::quantized {
namespace {

// The microkernels that dequantise in registers. V::kDequantizingNrPanels gives their shapes, as kNrPanels does for
// float weights. For one row of A and int4 codes, their limit is not memory but the dequantising: on AVX2, they take
// 3.6 vector operations for each 8 weights.
template <class V, Code kCode>
struct DequantizingMicrokernels {
  static constexpr int kMaxRows = sizeof V::kDequantizingNrPanels / sizeof V::kDequantizingNrPanels[0];
  static constexpr int kRowMultiple = 1;
  static constexpr int nr_panels(Index mr) { return V::kDequantizingNrPanels[mr - 1]; }

  // The steps of the Prefetcher in one iteration of the inner loop, which takes 8 values of K.
  template <int kPanels>
  static constexpr int kPrefetchSteps = ceil_div(kPanels * 8, kCodeKPerPrefetch<kCode>);

  template <int kMr, int kPanels>
  [[gnu::noinline]] static void run(const QuantizedGemm& gemm, Index row, Index panel, Prefetcher& prefetcher) {
    using Dequantize = Dequantizer<V, kCode>;
    using Accumulators = VectorAccumulators<V, kMr, kPanels>;
    constexpr int kVectors = Accumulators::kVectors;
    constexpr int kPerPanel = Accumulators::kPerPanel;
    const Layout& layout = *gemm.layout;
    const Index a_stride = gemm.a.stride;
    const Index b_stride = layout.panel_bytes;
    const Index c_stride = gemm.c.stride;
    const Index c_offset = row * c_stride + panel * kPanel;
    const float* a = as<float>(gemm.a.data) + row * a_stride;
    const std::byte* b = gemm.b + panel * b_stride + layout.codes_at + gemm.k_begin * kBytesPerK<kCode>;
    Prefetcher ahead = prefetcher;  // A local copy stays in registers.

    for_each_group_part(gemm, layout.k, [&](const GroupPart& part) CPU_OPS_INLINE_LAMBDA {
      const auto record = [&](int v) CPU_OPS_INLINE_LAMBDA {
        return GroupRecord<V>(layout, part, panel + v / kPerPanel, v % kPerPanel * V::kLanes);
      };
      Dequantize dequantizers[kVectors];
      CPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) dequantizers[v].start(record(v));
      Accumulators acc;
      acc.load(gemm.partial + c_offset, c_stride, part.continues_group);
      for (Index k = part.k_begin; k < part.k_end; k += 8, a += 8, b += 8 * kBytesPerK<kCode>) {
        CPU_OPS_UNROLL
        for (int step = 0; step < kPrefetchSteps<kPanels>; ++step) ahead.step();
        CPU_OPS_UNROLL
        for (int half = 0; half < 2; ++half) {
          typename Dequantize::Quads quads[kVectors];
          CPU_OPS_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            quads[v] = dequantizers[v].load(b + v / kPerPanel * b_stride, v % kPerPanel * V::kLanes, half);
          }
          CPU_OPS_UNROLL
          for (int i = 0; i < 4; ++i) {
            CPU_OPS_UNROLL
            for (int v = 0; v < kVectors; ++v) {
              const auto weights = dequantizers[v].at(quads[v], i);
              CPU_OPS_UNROLL
              for (int r = 0; r < kMr; ++r) {
                const auto x = V::load_a(a + r * a_stride + 4 * half + i);
                acc.sums[r][v] = V::accumulate(acc.sums[r][v], x, weights);
              }
            }
          }
        }
      }
      if (!part.ends_group) return acc.store(gemm.partial + c_offset, c_stride);
      CPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const auto scales = record(v).scales() * (1 / Dequantize::kFactor);
        CPU_OPS_UNROLL
        for (int r = 0; r < kMr; ++r) {
          add_scaled<V>(gemm.c.data + c_offset + r * c_stride + v * V::kLanes, acc.sums[r][v], scales);
        }
      }
    });
    prefetcher = ahead;
  }
};

// Scales the sums of a finished group, which are in gemm.partial, and adds them to every row of one panel of C.
template <class V, Code kCode>
CPU_OPS_INLINE void add_scaled_panel(const QuantizedGemm& gemm, const GroupPart& part, Index panel) {
  constexpr int kVectors = kPanel / V::kLanes;
  typename V::Floats scales[kVectors];
  CPU_OPS_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    scales[v] =
        GroupRecord<V>(*gemm.layout, part, panel, v * V::kLanes).scales() * (1 / Dequantizer<V, kCode>::kFactor);
  }
  const auto [c, stride] = gemm.c;
  const float* const partial = gemm.partial;
  for (Index at = panel * kPanel, end = gemm.m * stride; at < end; at += stride) {
    CPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      add_scaled<V>(c + at + v * V::kLanes, V::load(partial + at + v * V::kLanes), scales[v]);
    }
  }
}

// The path for many rows. It dequantises NR columns of a group at a time, or as much of that as fits its buffer, and
// the float GEMM sums their products into gemm.partial.
template <class V, Code kCode>
void multiply_through_buffer(const QuantizedGemm& gemm) {
  using Element = typename V::PackedA;
  constexpr Index kBufferElements =
      (16 << 10) / sizeof(Element);  // 16 KiB, which leaves half of a small L1 for A and C.
  alignas(kCacheLine) Element buffer[kBufferElements];
  const Index max_panels = nr_panels<V>(gemm.m);
  const Index c_stride = gemm.c.stride;
  Prefetcher ahead(gemm.next, gemm.panels * (gemm.k_end - gemm.k_begin) / 8, buffer);

  for (Index first = 0; first < gemm.panels; first += max_panels) {
    const Index panels = min(max_panels, gemm.panels - first);
    const Index max_k = round_down(kBufferElements / (panels * kPanel), kChunk);
    float* const partial = gemm.partial + first * kPanel;
    for_each_group_part(gemm, max_k, [&](const GroupPart& part) CPU_OPS_INLINE_LAMBDA {
      Prefetcher local = ahead;
      for (Index p = 0; p < panels; ++p) {
        dequantize_panel<V, kCode>(gemm, part, first + p, buffer + p * max_k * kPanel, local);
      }
      ahead = local;
      multiply<V, Element>({
          .a = {gemm.a.data + (part.k_begin - gemm.k_begin) * kBytes<Element>, gemm.a.stride},
          .a_k = gemm.a_k + part.k_begin - gemm.k_begin,
          .b = {as_bytes(buffer), max_k * kPanel},
          .c = {partial, c_stride},
          .m = gemm.m,
          .panels = panels,
          .k = part.size(),
          .accumulate = part.continues_group,
      });
      for (Index p = first; p < first + panels && part.ends_group; ++p) add_scaled_panel<V, kCode>(gemm, part, p);
    });
  }
}

// The path for few rows multiplies with FMA, and bfloat16 instructions round differently. An ISA that uses those must
// therefore take the buffer for every M, or a row's bits would depend on the size of its batch.
template <class V, Code kCode>
CPU_OPS_INLINE bool dequantizes_in_registers(Index m) {
  return V::kKMultiple == 1 && m <= DequantizingMicrokernels<V, kCode>::kMaxRows;
}

template <class V, Code kCode>
Index float_input_nr_panels(Index m) {
  return dequantizes_in_registers<V, kCode>(m) ? DequantizingMicrokernels<V, kCode>::nr_panels(m) : nr_panels<V>(m);
}

template <class V, Code kCode>
void multiply_float_inputs(const QuantizedGemm& gemm) {
  if (!gemm.accumulate) clear_c<V>(gemm.c, gemm.m, gemm.panels);
  if constexpr (V::kKMultiple == 1) {
    if (dequantizes_in_registers<V, kCode>(gemm.m)) {
      const Index prefetch_steps = (gemm.k_end - gemm.k_begin) / kCodeKPerPrefetch<kCode>;
      return GemmLoops<DequantizingMicrokernels<V, kCode>>::multiply(gemm, prefetch_steps);
    }
  }
  multiply_through_buffer<V, kCode>(gemm);
}

}  // namespace
}  // namespace cpu_ops::quantized
