// VSX with the matrix unit of Power ISA 3.1: POWER10 and POWER11.
#pragma once

#include "isa/vsx/vector.h"
#include "tiles/sums.h"

namespace cpu_ops {
namespace {

// An accumulator is 4 rows by 4 columns, and takes the outer product of two vectors. A lane of those is one float32,
// or a pair of bfloat16. Rows past the last are computed again as the last, and not stored.
template <class V, class T, int kRows, int kPanels>
struct MmaSums {
  using Left = typename V::Left;
  using Floats = Vsx::Floats;
  using Bytes = __vector unsigned char;
  static constexpr int kQuads = (kRows + 3) / 4;
  static constexpr int kVectors = kPanels * kPanel / 4;
  static_assert(kQuads * kVectors <= 8);

  // A line of each row, which 8 permutes turn into 4 left operands. They issue beside the matrix unit's work.
  static constexpr int kRound = kLineBytes / sizeof(Left);

  __vector_quad sums[kQuads * kVectors];

  CPU_OPS_INLINE void load(const float* from, Index stride, bool accumulate) {
    CPU_OPS_UNROLL
    for (int i = 0; i < kQuads * kVectors; ++i) {
      const auto at = [&](int r) CPU_OPS_INLINE_LAMBDA {
        return accumulate ? read<Bytes>(from + row(i / kVectors, r) * stride + i % kVectors * 4) : Bytes{};
      };
      __builtin_mma_assemble_acc(&sums[i], at(3), at(2), at(1), at(0));
    }
  }

  template <int kDepth>
  CPU_OPS_INLINE void add(const Left* left, Index left_stride, const T* right, Index right_stride) {
    Line held[kQuads][4];
    CPU_OPS_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      CPU_OPS_UNROLL
      for (int r = 0; r < 4; ++r) {
        const Left* const from = left + row(quad, r) * left_stride;
        held[quad][r] = kDepth == kRound ? read<Line>(from) : read<std::uint32_t>(from) + Line{};
      }
      riffle<4>(held[quad]);
    }
    CPU_OPS_UNROLL
    for (int k = 0; k < kDepth; k += V::kPack) {
      CPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const T* const from = right + v / 4 * right_stride + k * kPanel + v % 4 * 4 * V::kPack;
        const Bytes passing = V::kPack == 2 ? read<Bytes>(from) : bit_cast<Bytes>(Vsx::load(from));
        CPU_OPS_UNROLL
        for (int quad = 0; quad < kQuads; ++quad) {
          const auto rows = bit_cast<Bytes>(held[quad][k / V::kPack]);
          if constexpr (V::kPack == 2) {
            __builtin_mma_xvbf16ger2pp(&sums[quad * kVectors + v], rows, passing);
          } else {
            __builtin_mma_xvf32gerpp(&sums[quad * kVectors + v], rows, passing);
          }
        }
      }
    }
  }

  CPU_OPS_INLINE void store(float* to, Index stride) {
    CPU_OPS_UNROLL
    for (int i = 0; i < kQuads * kVectors; ++i) {
      Floats rows[4];
      __builtin_mma_disassemble_acc(rows, &sums[i]);
      CPU_OPS_UNROLL
      for (int r = 0; r < 4; ++r) {
        if (i / kVectors * 4 + r < kRows) write(to + row(i / kVectors, r) * stride + i % kVectors * 4, rows[r]);
      }
    }
  }

 private:
  static constexpr Index row(int quad, int r) { return min(4 * quad + r, kRows - 1); }
};

// For float32, and for float16, which is widened: the matrix unit's own float16 would round softmax weights to it.
// xvf32gerpp is an FMA in each lane, so the parent's kernels for plain weights give the same bits.
struct VsxMma : Vsx {
  static constexpr Features kNeeds = {.hwcap = kPowerVsx, .hwcap2 = kPowerIsa30 | kPowerIsa31 | kPowerMma};

  // All 8 accumulators, as 4x32 or as 8x16.
  static constexpr int kTilePanels[] = {2, 2, 2, 2, 1, 1, 1, 1};
  static constexpr int kRowStep = 4;

  template <class T, int kRows, int kPanels>
  using Sums = MmaSums<VsxMma, T, kRows, kPanels>;
};

struct VsxMmaBf16 : VsxMma {
  using Left = BFloat16;
  static constexpr int kPack = 2;

  template <class T, int kRows, int kPanels>
  using Sums = MmaSums<VsxMmaBf16, T, kRows, kPanels>;

  CPU_OPS_INLINE static void store_left(BFloat16* to, Floats x) {
    Bits rounded;
    asm("xvcvspbf16 %x0, %x1" : "=wa"(rounded) : "wa"(x));
    narrow(to, rounded);
  }
};

}  // namespace
}  // namespace cpu_ops
