// The GEMM of the grouped format.
//
//   for each NR columns of B
//     for each block of K                      decode its scales and offsets
//       for each slab of the block             unpack its codes into a buffer in L1
//         for each block of up to MR rows
//           for each group                     group_microkernel()
//
// So a type costs only its decoding and unpacking, which all rows share. A single row has nobody to share with, and
// unpacks in registers. So do a few rows on Zen 4 and 5, whose adders are idle beside the dots. All paths add the same
// products in the same order, so they give the same bits.
#pragma once

#include "kernels/formats/grouped/microkernel.h"

namespace cpu_ops::grouped {
namespace {

// A single row takes four vectors of columns, which is enough to keep up with memory.
template <class V>
inline constexpr int kOneRowPanels = 4 * V::kLanes / kPanel;

template <class V>
Index nr_panels(Index m) {
  return m == 1 ? kOneRowPanels<V> : V::kGroupedNrPanels;
}

template <class Dot, Codes kCodes>
class GroupedLoops {
 public:
  static void multiply(const Operands& gemm) {
    if (!gemm.accumulate) clear_c<V>(gemm.c, gemm.m, gemm.panels);
    if (gemm.m == 1) return multiply_one_row(gemm);
    if constexpr (kHoldsTotals<Dot>) {
      if (gemm.in_place) return multiply_in_place(gemm);
    }
    multiply_rows(gemm);
  }

 private:
  using V = typename Dot::V;
  using Chunk = AChunk<typename Dot::Element>;
  static constexpr int kGroup = traits_of(kCodes).group;

  // Calls visit(b, pass, a_chunk, c, prefetcher) for each block of each kPanels panels. The pass covers the block.
  // `prefetch_steps` is how often that steps the prefetcher for each chunk.
  template <int kPanels, class Visit>
  CPU_OPS_INLINE static void for_each_block(const Operands& gemm, Index prefetch_steps, Visit visit) {
    const Index chunks = ceil_div(gemm.panels, kPanels) * (gemm.k_end - gemm.k_begin) / kChunk;
    Prefetcher ahead(gemm.next, chunks * prefetch_steps, gemm.a, V::kPrefetchStreams);
    Factors factors[kPanels];
    for (Index first = 0; first < gemm.panels; first += kPanels) {
      const Index panels = min(kPanels, gemm.panels - first);
      for (Index k = gemm.k_begin; k < gemm.k_end; k += kBlock) {
        StoredB<Dot, kCodes, kPanels> b;
        for (Index p = 0; p < kPanels; ++p) {
          const std::byte* const panel = gemm.b.data + (first + min(p, panels - 1)) * gemm.b.panel_bytes;
          b.chunks[p] = gemm.b.read_block(gemm.b.layout, panel, k, factors[p]);
        }
        const Pass pass = {
            .factors = factors,
            .first_chunk = 0,
            .chunks = min(kBlock, gemm.k_end - k) / kChunk,
            .panels = panels,
            .has_offsets = gemm.b.has_offsets,
            .c_stride = gemm.c.stride,
        };
        visit(b, pass, (gemm.a_k + k - gemm.k_begin) / kChunk, gemm.c.data + first * kPanel, ahead);
      }
    }
  }

  static void multiply_one_row(const Operands& gemm) {
    constexpr int kPanels = kOneRowPanels<V>;
    for_each_block<kPanels>(
        gemm, StoredB<Dot, kCodes, kPanels>::kPrefetchSteps,
        [&](const auto& b, const Pass& pass, Index a_chunk, float* c, Prefetcher& ahead) CPU_OPS_INLINE_LAMBDA {
          group_microkernel<Dot, kGroup, 1, kPanels>(as<Chunk>(gemm.a) + a_chunk, b, pass, c, ahead);
        });
  }

  static constexpr int kPanels = V::kGroupedNrPanels;
  static constexpr int kVectors = kPanels * kPanel / V::kLanes;
  static constexpr int kUnpackPrefetches =
      ceil_div(StoredB<Dot, kCodes, kPanels>::kPrefetchSteps - UnpackedB<Dot, kPanels>::kPrefetchSteps, kVectors);
  static constexpr Index kChunkWords = kChunk / Dot::kStepK * kPanels * kPanel;

  // The chunks of a slab. It takes at most 16 KiB, which leaves half of a small L1 for A, C and the factors.
  static constexpr Index kSlabChunks = min(kBlock / kChunk, (16 << 10) / (kChunkWords * sizeof(std::uint32_t)));

  static void multiply_in_place(const Operands& gemm) {
    const ARowBlocks<Dot> blocks(gemm.m);
    for_each_block<kPanels>(gemm, blocks.count() * StoredB<Dot, kCodes, kPanels>::kPrefetchSteps,
                            [&](const auto& b, const Pass& pass, Index a_chunk, float* c, Prefetcher& ahead)
                                CPU_OPS_INLINE_LAMBDA { run_row_blocks(gemm, blocks, a_chunk, b, pass, c, ahead); });
  }

  static void multiply_rows(const Operands& gemm) {
    const ARowBlocks<Dot> blocks(gemm.m);
    alignas(kCacheLine) std::uint32_t slab[kSlabChunks * kChunkWords];
    const Index prefetch_steps =
        kUnpackPrefetches * kVectors + blocks.count() * UnpackedB<Dot, kPanels>::kPrefetchSteps;
    for_each_block<kPanels>(
        gemm, prefetch_steps, [&](auto b, Pass pass, Index a_chunk, float* c, Prefetcher& ahead) CPU_OPS_INLINE_LAMBDA {
          for (const Index end = pass.chunks; pass.first_chunk < end; pass.first_chunk += kSlabChunks) {
            pass.chunks = min(kSlabChunks, end - pass.first_chunk);
            for (Index chunk = 0; chunk < pass.chunks; ++chunk, b.next_chunk())
              unpack(b, slab + chunk * kChunkWords, ahead);
            run_row_blocks(gemm, blocks, a_chunk, UnpackedB<Dot, kPanels>{slab}, pass, c, ahead);
          }
        });
  }

  CPU_OPS_INLINE static void unpack(const StoredB<Dot, kCodes, kPanels>& b, std::uint32_t* __restrict words,
                                    Prefetcher& ahead) {
    CPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      CPU_OPS_UNROLL
      for (int step = 0; step < kUnpackPrefetches; ++step) ahead.step();
      typename V::Bits column[kChunk / Dot::kStepK];
      // A store might change the codes, as far as the compiler knows. So all the words of a quad come before it.
      constexpr int kWords = kQuadK / Dot::kStepK;
      CPU_OPS_UNROLL
      for (int first = 0; first < kChunk / Dot::kStepK; first += 2 * kWords) {
        CPU_OPS_UNROLL
        for (int step = first; step < first + 2 * kWords; ++step) column[step] = b.word(step, v);
        CPU_OPS_UNROLL
        for (int step = first; step < first + 2 * kWords; ++step) {
          write(words + step * kPanels * kPanel + v * V::kLanes, column[step]);
        }
      }
    }
  }

  template <class B>
  CPU_OPS_INLINE static void run_row_blocks(const Operands& gemm, const ARowBlocks<Dot>& blocks, Index a_chunk,
                                            const B& b, const Pass& pass, float* c, Prefetcher& ahead) {
    for (Index block = 0; block < blocks.count(); ++block) {
      const Index row = blocks.first_row(block);
      const Index mr = blocks.rows(block);
      const Chunk* const a = as<Chunk>(gemm.a) + row * gemm.a_chunks + (a_chunk + pass.first_chunk) * mr;
      run_row_block<kMostRows<Dot>>(mr, a, b, pass, c + row * pass.c_stride, ahead);
    }
  }

  // This recurses until kMr equals `mr`.
  template <int kMr, class B>
  CPU_OPS_INLINE static void run_row_block(Index mr, const Chunk* a, const B& b, const Pass& pass, float* c,
                                           Prefetcher& ahead) {
    // Several rows are split evenly, so a block has a single row only if MR is 2.
    if constexpr (kMr > (kMostRows<Dot> > 2 ? 2 : 1)) {
      if (mr < kMr) return run_row_block<kMr - 1>(mr, a, b, pass, c, ahead);
    }
    group_microkernel<Dot, kGroup, kMr, kPanels>(a, b, pass, c, ahead);
  }
};

}  // namespace
}  // namespace cpu_ops::grouped
