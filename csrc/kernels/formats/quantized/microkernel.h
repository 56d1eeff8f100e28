// The microkernel of every quantised GEMM. A tile (tiles.h) sums the products of a span, from B as it is stored or as
// it was unpacked (words.h). The sums are then scaled and added to C (totals.h).
#pragma once

#include "kernels/formats/quantized/tiles.h"
#include "kernels/formats/quantized/totals.h"

namespace cpu_ops::quantized {
namespace {

// What a span's sum needs before it joins C. Each kind does the work of those before it too.
enum class Fold : std::uint8_t { kScaleOfB, kScaleOfA, kOffset };

// What all row blocks share when they multiply some spans of one length by NR columns.
struct Pass {
  float* factors;
  Index spans;
  Index span;
  Index panels;  // Those that exist. The others repeat the last one, and their sums are dropped.
  Index c_stride;
  Fold fold;
};

template <Fold kFold, class Tiles, int kMr, class B, class Block, class Totals>
CPU_OPS_INLINE void add_span(Block& sums, const float* terms, const float* factors, Totals& totals) {
  using Dot = typename Tiles::Dot;
  using V = typename Dot::V;
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  constexpr int kTogether = V::kLanes == 4 ? 2 : 1;  // Narrow vectors are loaded in pairs.
  Floats scales[kTogether] = {};
  Floats offsets = {};
  totals.update([&](int r, int j, Floats total) CPU_OPS_INLINE_LAMBDA {
    if (r == 0 && j % kTogether == 0) {
      CPU_OPS_UNROLL
      for (int i = 0; i < kTogether; ++i) scales[i] = Block::of_columns(factors + kScale * B::kColumns, j + i);
      V::pair_up(scales[0], scales[kTogether - 1]);
    }
    if (r == 0 && kFold == Fold::kOffset) offsets = Block::of_columns(factors + kOffset * B::kColumns, j);
    Floats sum = sums.at(r, j);
    if constexpr (Dot::kHasBias && Tiles::starts_from_zero(kMr)) {
      sum = bit_cast<Floats>(bit_cast<Bits>(sum) + bit_cast<Bits>(Block::of_rows(terms + kRowStart * kMr, r)));
    }
    sum = value_of<Dot, B::kFactor>(sum);
    if constexpr (kFold >= Fold::kScaleOfA) {
      if constexpr (kMr > 1 && Block::kRowSets == kMr && requires { &V::multiply_by_one_of_four; }) {
        sum = V::multiply_by_one_of_four(sum, terms + kAScale * kMr, r);
      } else {
        sum *= Block::of_rows(terms + kAScale * kMr, r);
      }
    }
    total = V::fma(sum, scales[j % kTogether], total);
    return kFold == Fold::kOffset ? V::fma(Block::of_rows(terms + kASum * kMr, r), offsets, total) : total;
  });
}

// The values of K in one round of a microkernel's inner loop, and whether that is always a whole span. It must be if
// it is less than a stride of B.
struct Round {
  int k;
  bool is_span;
};

// Adds the products of a pass to kMr rows of C. It is never inlined, so that its loops have all the registers to
// themselves.
template <class Tiles, int kMr, Round kRound, class B>
CPU_OPS_SEPARATE_VALUES [[gnu::noinline]] void span_microkernel(const std::uint32_t* a_words, const float* a_terms,
                                                                const B& first_b, const Pass& shared, float* c,
                                                                Prefetcher& prefetcher) {
  using Dot = typename Tiles::Dot;
  using V = typename Dot::V;
  using Tile = typename Tiles::template Tile<kMr, B::kColumns / kPanel>;
  using Block = typename Tile::Block;
  using Totals = std::conditional_t<Tile::kHeldVectors == kAddsToC, TotalsInC<V, Block>,
                                    TotalsInCopy<V, Block, Tile::kHeldVectors>>;
  constexpr int kSteps = kRound.k / Dot::kStepK;
  constexpr int kParts = B::kStrideK / kRound.k;
  static_assert(kParts == 1 || kRound.is_span);
  constexpr int kSpanFactors = kFactorKinds * B::kColumns;
  // Local copies stay in registers.
  const Pass pass = shared;
  Prefetcher ahead = prefetcher;
  const std::size_t rounds_per_span = static_cast<std::size_t>(pass.span) / kRound.k;

  // A tile may be narrower than a panel.
  CPU_OPS_ROLLED
  for (int column = 0; column < B::kColumns; column += Block::kColumns) {
    InterleavedBlock<std::uint32_t, Tiles::kAWords, kMr> a = {a_words};
    B b = first_b.from_column(column);
    const float* terms = a_terms;
    const float* factors = pass.factors + column;
    const float* const end = factors + pass.spans * kSpanFactors;
    typename Totals::Memory memory;
    Totals totals(memory, {c + column, pass.c_stride}, pass.panels);
    do {
      CPU_OPS_UNROLL
      for (int part = 0; part < kParts; ++part, terms += kTermKinds * kMr, factors += kSpanFactors) {
        Tile tile(terms, factors);
        std::size_t rounds = rounds_per_span;
        do {
          tile.template add<kSteps>(a, b, part * kSteps, ahead);
          a.advance(kSteps);
          if (part == kParts - 1) b.advance();
          // Hides the strides from GCC, which would otherwise work out the final values beside the loop.
          if constexpr (!kRound.is_span) asm("" : "+r"(a.data), "+r"(rounds));
        } while (!kRound.is_span && --rounds != 0);
        Block sums = tile.finish();
        if (pass.fold == Fold::kScaleOfB) [[likely]] {
          add_span<Fold::kScaleOfB, Tiles, kMr, B>(sums, terms, factors, totals);
        } else if (pass.fold == Fold::kScaleOfA) {
          add_span<Fold::kScaleOfA, Tiles, kMr, B>(sums, terms, factors, totals);
        } else {
          add_span<Fold::kOffset, Tiles, kMr, B>(sums, terms, factors, totals);
        }
      }
    } while (factors != end);
    totals.finish();
  }
  prefetcher = ahead;
}

}  // namespace
}  // namespace cpu_ops::quantized
