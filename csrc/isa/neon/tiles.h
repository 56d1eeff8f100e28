// The tiles of the quantised GEMM on ARM. kernels/formats/quantized/tiles.h says what a tile is.
//
// They have 16 accumulators, as 4x16 or 8x8. That leaves registers for unpacking codes, and for some of C.
#pragma once

#include "kernels/formats/quantized/tiles.h"

namespace cpu_ops::quantized {
namespace {

// Up to how many rows a tile is 16 columns wide. Codes that take more registers to unpack leave room for fewer.
template <class Dot>
constexpr int wide_rows(Case use) {
  if (!use.in_place || !Dot::kIsInteger || use.codes == Codes::k4Bit || use.codes == Codes::k8Bit) return 4;
  return has_multipliers(use.codes) ? 1 : 2;
}

// These are never more than a panel wide, so a slice is one row of memory. They step the prefetcher once in each add(),
// but for a single row: that reads memory in order, as the CPU's own prefetcher expects.
template <class Dot, int kWideRows>
struct ArmTiles : TilesBase<Dot, 8, 1> {
  static constexpr int tile_columns(Index mr) { return mr <= kWideRows ? 16 : 8; }

  template <class B>
  static constexpr int prefetch_steps(Index mr) {
    return kPanel / tile_columns(mr);
  }
};

// FMLA, SDOT and SMLAL multiply by any lane of a register, so one load of a row of A serves four K steps.
template <class Dot, int kMr, int kWidth>
struct LaneTile : VectorAccumulators<typename Dot::V, kMr, 1, kWidth> {
  using V = typename Dot::V;
  using Bits = typename V::Bits;
  using Block = VectorAccumulators<V, kMr, 1, kWidth>;

  // 4x16 holds 4 vectors of A and 4 of B, and 8x8 holds 2 and 8. Both need a mask or two.
  static constexpr int kHeldVectors = kMr <= 2 ? 8 : kMr <= 4 ? 6 : 4;

  CPU_OPS_INLINE LaneTile(const float* terms, const float* /*factors*/) { start_sums<Dot, kMr>(*this, terms); }

  template <int kSteps, class A, class B>
  CPU_OPS_INLINE void add(A a, const B& b, int first, Prefetcher& ahead) {
    constexpr int kHeldSteps = kMr <= 4 ? 2 : 4;
    if constexpr (kMr > 1) ahead.step_along_row();
    Bits rows[kMr];
    CPU_OPS_UNROLL
    for (int step = 0; step < kSteps; step += kHeldSteps) {
      CPU_OPS_UNROLL
      for (int v = 0; v < Block::kVectors; v += 2) {
        Bits words[kHeldSteps][2];
        CPU_OPS_UNROLL
        for (int i = 0; i < kHeldSteps; ++i) {
          words[i][0] = b.word(first + step + i, v);
          words[i][1] = b.word(first + step + i, v + 1);
          V::pair_up(words[i][0], words[i][1]);
        }
        CPU_OPS_UNROLL
        for (int r = 0; r < kMr; ++r) {
          if (v == 0 && step % 4 == 0 && r % 2 == 0) load_two_rows(a, r, step, rows);
          CPU_OPS_UNROLL
          for (int j = 0; j < 2; ++j) {
            auto& sum = this->sums[r][v + j];
            CPU_OPS_UNROLL
            for (int i = 0; i < kHeldSteps; i += 2) {
              sum = (step + i) % 4 == 0 ? add_two_steps<0>(sum, words[i][j], words[i + 1][j], rows[r])
                                        : add_two_steps<2>(sum, words[i][j], words[i + 1][j], rows[r]);
            }
          }
        }
      }
    }
  }

  CPU_OPS_INLINE Block finish() { return *this; }

 private:
  template <class A>
  CPU_OPS_INLINE static void load_two_rows(A a, int r, int step, Bits (&rows)[kMr]) {
    rows[r] = read<Bits>(a.at(r, step));
    if (r + 1 == kMr) return;
    rows[r + 1] = read<Bits>(a.at(r + 1, step));
    V::pair_up(rows[r], rows[r + 1]);
  }

  // Multiplies by lanes kLane and kLane + 1 of the row. Between separate statements, GCC would often copy the sum.
  template <int kLane>
  CPU_OPS_INLINE static typename V::Floats add_two_steps(typename V::Floats sum, Bits first, Bits second, Bits row) {
    if constexpr (Dot::kStepK == 1) {
      asm volatile("fmla %0.4s, %1.4s, %3.s[%4]\n\tfmla %0.4s, %2.4s, %3.s[%4 + 1]"
                   : "+&w"(sum)
                   : "w"(first), "w"(second), "w"(row), "i"(kLane));
    } else if constexpr (Dot::kStepK == 2) {
      asm volatile(
          "smlal %0.4s, %1.4h, %3.h[%4]\n\tsmlal2 %0.4s, %1.8h, %3.h[%4 + 1]\n\t"
          "smlal %0.4s, %2.4h, %3.h[%4 + 2]\n\tsmlal2 %0.4s, %2.8h, %3.h[%4 + 3]"
          : "+&w"(sum)
          : "w"(first), "w"(second), "x"(row), "i"(2 * kLane));
    } else {
      asm volatile("sdot %0.4s, %1.16b, %3.4b[%4]\n\tsdot %0.4s, %2.16b, %3.4b[%4 + 1]"
                   : "+&w"(sum)
                   : "w"(first), "w"(second), "w"(row), "i"(kLane));
    }
    return sum;
  }
};

template <class Dot, int kWideRows>
struct LaneTiles : ArmTiles<Dot, kWideRows> {
  template <int kMr, int kPanels>
  using Tile = LaneTile<Dot, kMr, LaneTiles::tile_columns(kMr)>;
};

}  // namespace
}  // namespace cpu_ops::quantized
