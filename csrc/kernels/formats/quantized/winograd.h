// Winograd's inner product, for a CPU whose integer adders are idle beside its multipliers. For two K steps,
//
//   a1 . b1 + a2 . b2 = (a1 + b2) . (a2 + b1) - a1 . a2 - b1 . b2
//
// The last two terms belong to a row of A and to a column of B alone, so they are worked out once, when those are
// packed, and the sums start from them. That leaves one dot and two adds in place of two dots. In integers it is exact,
// so it changes no bit. a_limit() keeps the adds from overflowing.
//
// A chunk's K steps make couples: step i of its first half, and step i of its second. Only kWinogradPairs of those
// are multiplied this way, since with all of them the adders would be the limit.
//
// A byte dot takes one unsigned operand. So there a1 + b2 is made unsigned, by adding 128 to b2.
#pragma once

#include "kernels/formats/quantized/tiles.h"

namespace cpu_ops::quantized {
namespace {

template <class Tiles>
struct Winograd {
  using Dot = typename Tiles::Dot;
  using V = typename Dot::V;
  using Bits = typename V::Bits;
  static constexpr int kCouples = kChunk / Dot::kStepK / 2;
  static constexpr int kAddedToB2 = Dot::kStepK == 4 ? 128 : 0;

  // The pairs are spread evenly, so that the CPU always has work for both kinds of pipe in view.
  static constexpr bool is_pair(int couple) {
    return couple * Tiles::kWinogradPairs % kCouples < Tiles::kWinogradPairs;
  }

  CPU_OPS_INLINE static Bits add(Bits x, Bits y) {
    using Elements = Lanes<std::make_unsigned_t<typename Dot::Element>, V::kLanes * Dot::kStepK>;
    return bit_cast<Bits>(bit_cast<Elements>(x) + bit_cast<Elements>(y));
  }

  // Takes the unsigned words of a chunk of B, and turns those of the pairs into b1 and b2. Returns -(b1 . b2).
  CPU_OPS_INLINE static Bits prepare_b(Bits (&words)[2 * kCouples], int bias) {
    const auto everywhere = [](int x) CPU_OPS_INLINE_LAMBDA {
      return (Dot::kStepK == 4 ? (x & 0xff) * 0x01010101U : (x & 0xffff) * 0x00010001U) + Bits{};
    };
    typename V::Floats sum = {};
    CPU_OPS_UNROLL
    for (int i = 0; i < kCouples; ++i) {
      if (!is_pair(i)) continue;
      words[i] = add(words[i], everywhere(-bias));
      words[kCouples + i] = add(words[kCouples + i], everywhere(kAddedToB2 - bias));
      sum = Dot::add(sum, words[i], words[kCouples + i]);
    }
    return -bit_cast<Bits>(sum);
  }

  // Takes the two halves of a chunk of A, with a value in each lane. Returns what its row's start has to make up for.
  CPU_OPS_INLINE static Bits excess_of_a(Bits first, Bits second, int bias) {
    static_assert(2 * V::kLanes == kChunk);
    const auto couples = bit_cast<Bits>(lane_numbers<V>()) / Dot::kStepK;
    const auto in_pairs = couples * Tiles::kWinogradPairs % kCouples < Tiles::kWinogradPairs;
    return in_pairs ? (first + kAddedToB2) * second : (first + second) * bias;
  }
};

template <class Tiles, int kMr, int kPanels, int kHeld>
struct WinogradTile : BroadcastTile<typename Tiles::Dot, kMr, kPanels, kHeld> {
  using Dot = typename Tiles::Dot;
  using Bits = typename Dot::Bits;
  using Pairs = Winograd<Tiles>;
  static constexpr int kVectors = WinogradTile::Block::kVectors;

  CPU_OPS_INLINE WinogradTile(const float* terms, const float* factors) : WinogradTile::BroadcastTile(terms, factors) {
    CPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto start = read<Bits>(factors + kColumnStart * kPanels * kPanel + v * Dot::V::kLanes);
      CPU_OPS_UNROLL
      for (auto& row : this->sums) row[v] = bit_cast<typename Dot::Floats>(bit_cast<Bits>(row[v]) + start);
    }
  }

  template <int kSteps, class A, class B>
  CPU_OPS_INLINE void add(A a, const B& b, int /*first*/, Prefetcher& ahead) {
    static_assert(kSteps == 2 * Pairs::kCouples);
    CPU_OPS_UNROLL
    for (int i = 0; i < Pairs::kCouples; ++i) {
      prefetch_for_step<Dot, B>(2 * i, ahead);
      prefetch_for_step<Dot, B>(2 * i + 1, ahead);
      const int second = Pairs::kCouples + i;
      if (!Pairs::is_pair(i)) {
        this->add_step(a, i, b, i);
        this->add_step(a, second, b, second);
        continue;
      }
      struct Two {
        Bits first;
        Bits second;
      };
      asm volatile("" ::: "memory");  // Keeps the loads here, where there are registers for them.
      add_outer_product(
          this->sums,
          [&](int r) CPU_OPS_INLINE_LAMBDA { return Two{Dot::load_a(a.at(r, i)), Dot::load_a(a.at(r, second))}; },
          [&](int v) CPU_OPS_INLINE_LAMBDA { return Two{b.word(i, v), b.word(second, v)}; },
          [](auto sum, Two x, Two words) CPU_OPS_INLINE_LAMBDA {
            return Dot::V::template dot_of_sums<typename Dot::Element>(sum, x.first, words.second, x.second,
                                                                       words.first);
          });
    }
    ahead.turn_at_row_end();
  }
};

template <class Dot, int kRows, int kNrPanels, int kPairs, int kHeld = kAddsToC>
struct WinogradTiles : TilesBase<Dot, kRows, kNrPanels> {
  static constexpr int kWinogradPairs = kPairs;

  template <int kMr, int kPanels>
  using Tile = WinogradTile<WinogradTiles, kMr, kPanels, kHeld>;
};

}  // namespace
}  // namespace cpu_ops::quantized
