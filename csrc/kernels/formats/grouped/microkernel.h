// The microkernel of the grouped GEMM, and the two places from which it can read B.
#pragma once

#include "kernels/formats/grouped/pack_a.h"
#include "kernels/formats/grouped/totals.h"
#include "kernels/gemm/accumulators.h"

namespace cpu_ops::grouped {
namespace {

// B as it is stored. Its codes are unpacked in registers, each time they are read.
template <class Dot, Codes kCodes, int kPanels>
struct StoredB {
  using V = typename Dot::V;
  static constexpr int kPerPanel = kPanel / V::kLanes;
  static constexpr int kUnrolledSteps = kChunk;  // The shifts must be constants.

  // Enough for a chunk and its share of the records.
  static constexpr int kPrefetchSteps = ceil_div(kPanels * (chunk_bytes(kCodes) + kCacheLine), Prefetcher::kStepBytes);

  const std::byte* chunks[kPanels];

  // The word of vector `v` for K step number `step` of the current chunk. The compiler loads a quad only once.
  [[nodiscard]] CPU_OPS_INLINE typename V::Bits word(int step, int v) const {
    constexpr int kWords = kQuadK / Dot::kStepK;
    const std::byte* const columns = chunks[v / kPerPanel] + v % kPerPanel * sizeof(typename V::Bits);
    if constexpr (requires { Dot::template word_of_nibbles<kCodes>(columns, step); }) {
      return Dot::template word_of_nibbles<kCodes>(columns, step);
    } else {
      const auto quad = load_quad<V, kCodes, Dot::kSignedQuads>(columns, step / kWords);
      return Dot::template word<traits_of(kCodes).bias>(quad, step % kWords);
    }
  }

  CPU_OPS_INLINE void next_chunk() {
    CPU_OPS_UNROLL
    for (const std::byte*& chunk : chunks) chunk += chunk_bytes(kCodes);
  }
};

// B in a buffer of unpacked words, as [K step][kPanels * kPanel].
template <class Dot, int kPanels>
struct UnpackedB {
  using V = typename Dot::V;
  static constexpr int kColumns = kPanels * kPanel;
  static constexpr int kUnrolledSteps = Dot::kStepK == 4 ? 8 : 4;
  static constexpr int kPrefetchSteps = kPanels;  // Half of what 4 bits need. Unpacking does the rest.

  const std::uint32_t* words;

  [[nodiscard]] CPU_OPS_INLINE typename V::Bits word(int step, int v) const {
    return read<typename V::Bits>(words + step * kColumns + v * V::kLanes);
  }

  CPU_OPS_INLINE void next_chunk() { words += kChunk / Dot::kStepK * kColumns; }
};

// What all row blocks share when they multiply a range of chunks, within one block, by NR columns.
struct Pass {
  const Factors* factors;  // For each panel.
  Index first_chunk;       // Within the block.
  Index chunks;
  Index panels;  // Those that exist. The others repeat the last one, and their sums are dropped.
  bool has_offsets;
  Index c_stride;
};

// How a microkernel's loop over the K steps of a group is unrolled, and how it spreads its prefetches over them. In a
// burst they would stall it, and memory would then be idle while it multiplies.
template <class Dot, int kGroup, class B>
struct Unrolling {
  static constexpr int kGroupSteps = kGroup / Dot::kStepK;
  static constexpr int kSteps = min(kGroupSteps, B::kUnrolledSteps);

  // A loop that stays rolled has no place for them, so they come before it.
  static constexpr bool kIsRolled = kSteps < kGroupSteps;

  // `step` counts within a chunk.
  static constexpr int prefetches_before(int step) { return step * B::kPrefetchSteps / (kChunk / Dot::kStepK); }
};

// Adds a finished group to C.
template <class Dot, int kMr, int kVectors, class Totals>
CPU_OPS_INLINE void add_group(typename Dot::Floats (&sums)[kMr][kVectors], const AChunk<typename Dot::Element>* a,
                              int group_in_chunk, const Pass& pass, Index group, Totals& totals) {
  using V = typename Dot::V;
  constexpr int kPerPanel = kPanel / V::kLanes;
  const auto add = [&]<bool kHasOffsets>(std::bool_constant<kHasOffsets> /*tag*/) CPU_OPS_INLINE_LAMBDA {
    totals.for_each_vector([&](int v, auto update_row) CPU_OPS_INLINE_LAMBDA {
      const Factors& factors = pass.factors[v / kPerPanel];
      const auto scales = V::load(factors.scales[group] + v % kPerPanel * V::kLanes);
      const auto offsets = kHasOffsets ? V::load(factors.offsets[group] + v % kPerPanel * V::kLanes) : scales;
      CPU_OPS_UNROLL
      for (int r = 0; r < kMr; ++r) {
        update_row(r, [&](auto total) CPU_OPS_INLINE_LAMBDA {
          total = V::fma(Dot::to_floats(sums[r][v]) * a[r].scale, scales, total);
          return kHasOffsets ? V::fma(V::broadcast(a[r].sums[group_in_chunk]), offsets, total) : total;
        });
      }
    });
  };
  pass.has_offsets ? add(std::true_type()) : add(std::false_type());
}

// Adds the products of a pass to kMr rows of C. It is never inlined, so that its loop has all the registers to itself.
template <class Dot, int kGroup, int kMr, int kPanels, class B>
[[gnu::noinline]] void group_microkernel(const AChunk<typename Dot::Element>* a, const B& first_b, const Pass& shared,
                                         float* c, Prefetcher& prefetcher) {
  using V = typename Dot::V;
  using Floats = typename V::Floats;
  constexpr int kVectors = kPanels * kPanel / V::kLanes;
  constexpr int kGroups = kChunk / kGroup;
  using Loop = Unrolling<Dot, kGroup, B>;
  // Local copies stay in registers.
  const Pass pass = shared;
  B b = first_b;
  Prefetcher ahead = prefetcher;
  std::conditional_t<kHoldsTotals<Dot>, TotalsInRegisters<V, kMr, kVectors>, TotalsInMemory<V, kMr, kVectors>> totals(
      {c, pass.c_stride}, pass.panels);
  const auto prefetch_for = [&](int step, int steps) CPU_OPS_INLINE_LAMBDA {
    const int count = Loop::prefetches_before(step + steps) - Loop::prefetches_before(step);
    CPU_OPS_UNROLL
    for (int i = 0; i < count; ++i) ahead.step();
  };

  for (Index chunk = pass.first_chunk; chunk < pass.first_chunk + pass.chunks; ++chunk, a += kMr, b.next_chunk()) {
    CPU_OPS_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      if constexpr (Loop::kIsRolled) prefetch_for(g * Loop::kGroupSteps, Loop::kGroupSteps);
      Floats sums[kMr][kVectors];
      CPU_OPS_UNROLL
      for (int i = 0; i < kMr * kVectors; ++i) {
        constexpr bool kHasStart = kIsInteger<Dot> && !Dot::kSignedQuads;
        sums[i / kVectors][i % kVectors] =
            kHasStart ? bit_cast<Floats>(a[i / kVectors].starts[g] + typename V::Bits{}) : Floats{};
      }
      CPU_OPS_ROLLED
      for (int first = g * Loop::kGroupSteps; first < (g + 1) * Loop::kGroupSteps; first += Loop::kSteps) {
        CPU_OPS_UNROLL
        for (int i = 0; i < Loop::kSteps; ++i) {
          const int step = first + i;
          if constexpr (!Loop::kIsRolled) prefetch_for(g * Loop::kSteps + i, 1);
          add_outer_product(
              sums, [&](int r) CPU_OPS_INLINE_LAMBDA { return Dot::load_a(a[r].values + step * Dot::kStepK); },
              [&](int v) CPU_OPS_INLINE_LAMBDA { return b.word(step, v); },
              [](Floats sum, auto x, auto word) CPU_OPS_INLINE_LAMBDA { return Dot::add(sum, x, word); });
        }
      }
      add_group<Dot>(sums, a, g, pass, chunk * kGroups + g, totals);
    }
  }
  totals.finish();
  prefetcher = ahead;
}

}  // namespace
}  // namespace cpu_ops::grouped
