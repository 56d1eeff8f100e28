// A tile is the accumulators of one microkernel, with the instructions that add to them. Its members are:
//
//   Block                            the float accumulators in whose order it gives its sums (see VectorAccumulators)
//   kHeldVectors                     how many vectors of C fit in registers beside it: see totals.h
//   Tile(terms, factors)             starts a span, given the span's terms of A and factors of B
//   add<steps>(a, b, first, ahead)   adds K steps `first` to `first + steps` of B, and steps the prefetcher
//   finish()                         returns the span's sums, as a Block
//
// A family of tiles is a struct like BroadcastTiles. An ISA that has its own defines quantized_tiles<Dot, Case>(),
// which returns one.
#pragma once

#include "kernels/formats/quantized/words.h"
#include "kernels/gemm/accumulators.h"

namespace cpu_ops::quantized {
namespace {

// What an ISA may choose a family by, beside the Dot.
struct Case {
  Codes codes;
  AType a_type;
  bool in_place;  // Whether B is a StoredB.
};

// kHeldVectors for a tile that adds each span straight to C.
inline constexpr int kAddsToC = -1;

// What a family is unless it says otherwise.
template <class DotType, int kRows, int kNrPanels>
struct TilesBase {
  using Dot = DotType;
  static constexpr int kMaxRows = kRows;
  static constexpr int kRowMultiple = 1;  // The rows that one instruction updates.

  // NR. For one or two rows it is at least four vectors, which is enough to hide latencies and keep up with memory.
  static constexpr int kPanels = kNrPanels;
  static constexpr int kFewRowsPanels = max(kPanels, 4 * Dot::V::kLanes / kPanel);

  // A row block of packed A is [K steps / kAWords][row][kAWords].
  static constexpr int kAWords = 4;

  static constexpr bool kPairsQuads = false;  // As in CodeOrder.
  static constexpr int kWinogradPairs = 0;    // See winograd.h.

  // If this is above 0, reading B in place pays even for several row blocks, each of which unpacks it again: for up to
  // this many times Tuning::quantized_in_place_rows.
  static constexpr int kInPlaceReach = 0;

  // Whether the tile for `mr` rows ignores kRowStart, which is then added after it.
  static constexpr bool starts_from_zero(Index /*mr*/) { return false; }

  // How often the microkernel for `mr` rows steps the prefetcher, for all its columns and one stride of B.
  template <class B>
  static constexpr int prefetch_steps(Index /*mr*/) {
    return B::kPrefetchSteps;
  }
};

// Steps the prefetcher for K step number `step` of a stride of B. In a burst the prefetches would stall the
// microkernel, and memory would then be idle while it multiplies.
template <class Dot, class B>
CPU_OPS_INLINE void prefetch_for_step(int step, Prefetcher& ahead) {
  constexpr int kSteps = B::kStrideK / Dot::kStepK;
  const int count = (step + 1) * B::kPrefetchSteps / kSteps - step * B::kPrefetchSteps / kSteps;
  CPU_OPS_UNROLL
  for (int i = 0; i < count; ++i) ahead.step_along_row();
}

// Starts every accumulator of a Block from its row's kRowStart, if the Dot has a bias, and from zero otherwise.
template <class Dot, int kMr, class Block>
CPU_OPS_INLINE void start_sums(Block& block, const float* terms) {
  CPU_OPS_UNROLL
  for (int r = 0; r < Block::kRowSets; ++r) {
    const auto start = Dot::kHasBias ? Block::of_rows(terms + kRowStart * kMr, r) : typename Dot::Floats{};
    CPU_OPS_UNROLL
    for (int j = 0; j < Block::kColumnSets; ++j) block.at(r, j) = start;
  }
}

// The classic tile, which broadcasts a word of each row of A and multiplies it by vectors of B.
template <class Dot, int kMr, int kPanels, int kHeld>
struct BroadcastTile : VectorAccumulators<typename Dot::V, kMr, kPanels> {
  using Block = VectorAccumulators<typename Dot::V, kMr, kPanels>;
  static constexpr int kHeldVectors = kHeld;

  CPU_OPS_INLINE BroadcastTile(const float* terms, const float* /*factors*/) { start_sums<Dot, kMr>(*this, terms); }

  template <int kSteps, class A, class B>
  CPU_OPS_INLINE void add(A a, const B& b, int first, Prefetcher& ahead) {
    CPU_OPS_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      prefetch_for_step<Dot, B>(first + step, ahead);
      add_step(a, step, b, first + step);
    }
    ahead.turn_at_row_end();
  }

  CPU_OPS_INLINE Block finish() { return *this; }

 protected:
  template <class A, class B>
  CPU_OPS_INLINE void add_step(A a, int a_step, const B& b, int b_step) {
    // Several quads need the same line of codes. This barrier makes GCC load it again. Otherwise it would keep the
    // lines in registers, and spill accumulators to make room.
    if (b_step * Dot::kStepK % kQuadK == 0 && (kMr > 1 || !Dot::kIsInteger || B::kHasMultipliers))
      asm volatile("" ::: "memory");
    add_outer_product(
        this->sums, [&](int r) CPU_OPS_INLINE_LAMBDA { return Dot::load_a(a.at(r, a_step)); },
        [&](int v) CPU_OPS_INLINE_LAMBDA { return b.word(b_step, v); },
        [](auto sum, auto x, auto word) CPU_OPS_INLINE_LAMBDA { return Dot::add(sum, x, word); });
  }
};

template <class Dot, int kRows, int kNrPanels, int kHeld = kAddsToC>
struct BroadcastTiles : TilesBase<Dot, kRows, kNrPanels> {
  template <int kMr, int kPanels>
  using Tile = BroadcastTile<Dot, kMr, kPanels, kHeld>;
};

template <class Tiles, int kReach>
struct WithReach : Tiles {
  static constexpr int kInPlaceReach = kReach;
};

template <class Dot, Case kCase>
consteval auto choose_tiles() {
  using V = typename Dot::V;
  if constexpr (requires { V::template quantized_tiles<Dot, kCase>(); }) {
    return V::template quantized_tiles<Dot, kCase>();
  } else {
    return BroadcastTiles<Dot, V::kQuantizedMr, 1>();
  }
}

}  // namespace
}  // namespace cpu_ops::quantized
