// Advanced SIMD with BF16 and I8MM: Graviton 3 and later, AmpereOne, and Apple's M2 and later.
#pragma once

#include "isa/neon_dotprod/vector.h"
#include "kernels/formats/quantized/int8_accumulators.h"

namespace cpu_ops {
namespace {

// A vector of sums is 2 rows by 2 columns. An odd last row is computed twice, and stored once.
template <int kRows, int kPanels>
struct PairedSums {
  using Floats = Neon::Floats;
  static constexpr int kPairs = (kRows + 1) / 2;
  static constexpr int kVectors = kPanels * kPanel / 2;

  Floats sums[kPairs][kVectors];

  CPU_OPS_INLINE void load(const float* from, Index stride, bool accumulate) {
    CPU_OPS_UNROLL
    for (int i = 0; i < kPairs * kVectors; ++i) sums[i / kVectors][i % kVectors] = Floats{};
    if (!accumulate) return;
    CPU_OPS_UNROLL
    for (int i = 0; i < kPairs * kVectors; i += 2) {
      const int pair = i / kVectors;
      const int v = i % kVectors;
      Floats rows[] = {Neon::load(from + 2 * pair * stride + 2 * v), Neon::load(from + second(pair) * stride + 2 * v)};
      riffle<8>(rows);
      sums[pair][v] = rows[0];
      sums[pair][v + 1] = rows[1];
    }
  }

  CPU_OPS_INLINE void store(float* to, Index stride) const {
    CPU_OPS_UNROLL
    for (int i = 0; i < kPairs * kVectors; i += 2) {
      const int pair = i / kVectors;
      const int v = i % kVectors;
      Floats rows[] = {sums[pair][v], sums[pair][v + 1]};
      riffle<8>(rows);
      write(to + 2 * pair * stride + 2 * v, rows[0]);
      if (2 * pair + 1 < kRows) write(to + second(pair) * stride + 2 * v, rows[1]);
    }
  }

  // 8 bytes of each of two rows.
  CPU_OPS_INLINE static uint8x16_t load_pair(const void* left, Index stride_bytes, int pair) {
    const auto* const bytes = static_cast<const std::uint8_t*>(left);
    return vcombine_u8(read<uint8x8_t>(bytes + 2 * pair * stride_bytes),
                       read<uint8x8_t>(bytes + second(pair) * stride_bytes));
  }

 private:
  static constexpr Index second(int pair) { return min(2 * pair + 1, kRows - 1); }
};

template <int kRows, int kPanels>
struct BfmmlaSums : PairedSums<kRows, kPanels> {
  static constexpr int kRound = 4;

  template <int kDepth>
  CPU_OPS_INLINE void add(const BFloat16* left, Index left_stride, const BFloat16* right, Index right_stride) {
    add_outer_product(
        this->sums, [=](int pair) CPU_OPS_INLINE_LAMBDA { return BfmmlaSums::load_pair(left, 2 * left_stride, pair); },
        [=](int v) CPU_OPS_INLINE_LAMBDA {
          return read<Line>(right + v / (kPanel / 2) * right_stride + v % (kPanel / 2) * 2 * kRound);
        },
        [](auto sum, uint8x16_t rows, Line columns) CPU_OPS_INLINE_LAMBDA {
          asm volatile("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(rows), "w"(columns));
          return sum;
        });
  }
};

// SMMLA takes 2 columns at 8 depths, which a zip makes of two quads. So it shares its packing with SDOT.
template <int kBits, int kRows, int kPanels>
struct SmmlaSums : PairedSums<kRows, kPanels> {
  using Left = std::int8_t;
  static constexpr int kRound = 8;

  CPU_OPS_INLINE void add(Rows<const std::byte> left, Rows<const std::byte> right, Prefetcher& ahead) {
    CPU_OPS_UNROLL
    for (int step = 0; step < (kPanels * kBits + 4) / 8; ++step) ahead.step();
    add_outer_product(
        this->sums, [=](int pair) CPU_OPS_INLINE_LAMBDA { return SmmlaSums::load_pair(left.data, left.stride, pair); },
        [=](int v) CPU_OPS_INLINE_LAMBDA {
          const std::byte* const codes = right.data + v / (kPanel / 2) * right.stride;
          const int column = v % (kPanel / 2) / 2 * 4;
          const Line first = quantized::load_quad<Line, kBits>(codes, column, 0);
          const Line second = quantized::load_quad<Line, kBits>(codes, column, 1);
          return v % 2 == 0 ? zip<4, false>(first, second) : zip<4, true>(first, second);
        },
        [](auto sum, uint8x16_t rows, Line columns) CPU_OPS_INLINE_LAMBDA {
          asm volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(rows), "w"(columns));
          return sum;
        });
  }
};

// A vector of a panel is 2 columns at 4 depths, as BFMMLA takes it. The architecture defines BFMMLA as two BFDOT
// steps in rising order of depth, so the two kinds of tile give the same bits.
struct NeonBf16 : NeonDotprod {
  static constexpr Features kNeeds = {.hwcap = kArmAsimd | kArmDotProduct, .hwcap2 = kArmBf16 | kArmI8mm};

  using Left = BFloat16;
  static constexpr int kPack = 4;
  static constexpr int kRowStep = 2;

  // 3 pairs of rows x 8 pairs of columns = 24 sums, + 3 left + 1 right, of 32 registers.
  static constexpr int kTilePanels[] = {4, 2, 1, 1, 1, 1};

  using Neon::store;

  CPU_OPS_INLINE static void store(BFloat16* to, Floats x) {
    Halves rounded;
    asm("bfcvtn %0.4h, %1.4s" : "=w"(rounded) : "w"(x));
    write(to, rounded);
  }

  CPU_OPS_INLINE static void store_left(BFloat16* to, Floats x) { store(to, x); }

  // For one row, in which BFMMLA would spend half of its work on nothing. These make OuterSums a tile of BFDOT.
  CPU_OPS_INLINE static Halves load_left(const BFloat16* from) { return read<Halves>(from); }

  template <int kSums>
  CPU_OPS_INLINE static uint32x4x2_t load_right(const BFloat16* from, int v) {
    return vld2q_u32(reinterpret_cast<const std::uint32_t*>(from + v * kLanes * kPack));
  }

  CPU_OPS_INLINE static Floats accumulate(Floats sum, Halves left, uint32x4x2_t right) {
    asm volatile("bfdot %0.4s, %2.8h, %1.2h[0]" : "+w"(sum) : "w"(left), "w"(right.val[0]));
    asm volatile("bfdot %0.4s, %2.8h, %1.2h[1]" : "+w"(sum) : "w"(left), "w"(right.val[1]));
    return sum;
  }

  template <class T, int kRows, int kPanels>
  using Sums = std::conditional_t<kRows == 1, OuterSums<NeonBf16, T, kRows, kPanels>, BfmmlaSums<kRows, kPanels>>;

  template <int kBits, int kRows, int kPanels>
  using IntegerSums = std::conditional_t<kRows == 1, quantized::QuadSums<NeonBf16, kBits, kRows, kPanels>,
                                         SmmlaSums<kBits, kRows, kPanels>>;
};

}  // namespace
}  // namespace cpu_ops
