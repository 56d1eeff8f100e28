// VSX with the matrix unit of Power ISA 3.1: POWER10 and POWER11.
#pragma once

#include "isa/vsx/vector.h"
#include "kernels/formats/quantized/int8_accumulators.h"

namespace cpu_ops {
namespace {

// An accumulator is 4 rows by 4 columns, and takes the outer product of two vectors. A lane of those is one float32,
// a pair of bfloat16, or four bytes. Rows past the last are computed again as the last, and not stored.
template <int kRows, int kPanels>
struct Accumulators {
  using Floats = Vsx::Floats;
  using Bytes = __vector unsigned char;
  static constexpr int kQuads = (kRows + 3) / 4;
  static constexpr int kVectors = kPanels * kPanel / 4;
  static_assert(kQuads * kVectors <= 8);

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

  // Takes kLanes lanes of each row, 1 or 4. With 4, 8 permutes beside the matrix unit's work make 4 left operands.
  // Calls add(accumulator, left operand, right(lane, v)) for every accumulator, lane by lane.
  template <int kLanes, class Right, class Add>
  CPU_OPS_INLINE void add_lanes(Rows<const std::byte> left, Right right, Add add) {
    Line held[kQuads][4];
    CPU_OPS_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      CPU_OPS_UNROLL
      for (int r = 0; r < 4; ++r) {
        const std::byte* const from = left.data + row(quad, r) * left.stride;
        held[quad][r] = kLanes == 4 ? read<Line>(from) : read<std::uint32_t>(from) + Line{};
      }
      riffle<4>(held[quad]);
    }
    CPU_OPS_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      CPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const auto passing = bit_cast<Bytes>(right(lane, v));
        CPU_OPS_UNROLL
        for (int quad = 0; quad < kQuads; ++quad)
          add(&sums[quad * kVectors + v], bit_cast<Bytes>(held[quad][lane]), passing);
      }
    }
  }

 private:
  static constexpr Index row(int quad, int r) { return min(4 * quad + r, kRows - 1); }
};

template <class V, class T, int kRows, int kPanels>
struct MmaSums : Accumulators<kRows, kPanels> {
  using Left = typename V::Left;
  using Bytes = __vector unsigned char;
  static constexpr int kRound = max(kLineBytes / sizeof(Left), kPrefetchDepth<T>);

  template <int kDepth>
  CPU_OPS_INLINE void add(const Left* left, Index left_stride, const T* right, Index right_stride) {
    constexpr int kLanes = kDepth == kRound ? 4 : 1;
    CPU_OPS_UNROLL
    for (int k = 0; k < kDepth; k += kLanes * V::kPack) {
      this->template add_lanes<kLanes>(
          {as_bytes(left + k), left_stride * kBytes<Left>},
          [=](int lane, int v) CPU_OPS_INLINE_LAMBDA {
            const T* const from = right + v / 4 * right_stride + (k + lane * V::kPack) * kPanel + v % 4 * 4 * V::kPack;
            return V::kPack == 2 ? read<Bytes>(from) : bit_cast<Bytes>(Vsx::load(from));
          },
          [](__vector_quad* sum, Bytes rows, Bytes columns) CPU_OPS_INLINE_LAMBDA {
            if constexpr (V::kPack == 2) {
              __builtin_mma_xvbf16ger2pp(sum, rows, columns);
            } else {
              __builtin_mma_xvf32gerpp(sum, rows, columns);
            }
          });
    }
  }
};

template <int kBits, int kRows, int kPanels>
struct IntegerMmaSums : Accumulators<kRows, kPanels> {
  using Left = std::int8_t;
  static constexpr int kRound = 16;
  using Bytes = __vector unsigned char;

  CPU_OPS_INLINE void add(Rows<const std::byte> left, Rows<const std::byte> right, Prefetcher& ahead) {
    CPU_OPS_UNROLL
    for (int step = 0; step < kPanels * kBits / 4; ++step) ahead.step();
    this->template add_lanes<4>(
        left,
        [=](int lane, int v) CPU_OPS_INLINE_LAMBDA {
          return quantized::load_quad<Line, kBits>(right.data + v / 4 * right.stride + lane / 2 * kBits * kPanel,
                                                   v % 4 * 4, lane % 2);
        },
        [](__vector_quad* sum, Bytes rows, Bytes columns)
            CPU_OPS_INLINE_LAMBDA { __builtin_mma_xvi8ger4pp(sum, rows, columns); });
  }
};

// For float32, and for float16, which is widened: the matrix unit's own float16 would round softmax weights to it.
// xvf32gerpp is an FMA in each lane, so the parent's kernels for plain weights give the same bits.
struct VsxMma : Vsx {
  static constexpr Features kNeeds = {.hwcap = kPowerVsx, .hwcap2 = kPowerIsa30 | kPowerIsa31 | kPowerMma};

  // All 8 accumulators, as 4x32 or as 8x16.
  static constexpr int kTilePanels[] = {2, 2, 2, 2, 1, 1, 1, 1};
  static constexpr int kIntegerPanels[] = {2, 2, 2, 2, 1, 1, 1, 1};
  static constexpr int kRowStep = 4;

  template <int kBits, int kRows, int kPanels>
  using IntegerSums = IntegerMmaSums<kBits, kRows, kPanels>;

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
