// NEON with BF16 and I8MM: Graviton 3 and later, and AmpereOne. Apple's M2 and later can run it, but do not choose it.
#pragma once

#include "isa/neon_dotprod/vector.h"

namespace cpu_ops {
namespace {

// The accumulators of the matrix instructions BFMMLA and SMMLA. Each register holds a 2x2 block of C:
//
//   | row 0, column 0 | row 0, column 1 | row 1, column 0 | row 1, column 1 |
//
// load() and store() convert from and to the rows of C. If MR is odd, the last row's partner is computed from whatever
// the operand holds in its place, and is not stored.
template <int kMr, int kNr>
struct MmlaAccumulators {
  using Floats = Neon::Floats;
  static constexpr int kColumns = kNr;
  static constexpr int kPairs = (kMr + 1) / 2;  // Pairs of rows.
  static constexpr int kStrips = kNr / kStripColumns;

  // Two rows of a strip: its first two columns, and its last two.
  struct Sum {
    Floats halves[2];
  };
  Sum sums[kPairs][kStrips];

  static constexpr int kRegisters = 2 * kPairs * kStrips;
  CPU_OPS_INLINE Floats& operator[](int i) { return sums[i / 2 / kStrips][i / 2 % kStrips].halves[i % 2]; }

  CPU_OPS_INLINE void load(const float* from, Index stride, bool accumulate) {
    CPU_OPS_UNROLL
    for (int i = 0; i < kPairs * kStrips; ++i) sums[i / kStrips][i % kStrips] = {};
    if (!accumulate) return;
    CPU_OPS_UNROLL
    for (int i = 0; i < kPairs * kStrips; ++i) {
      const int pair = i / kStrips;
      const float* const strip = from + i % kStrips * kStripColumns;
      Sum rows = {Neon::load(strip + 2 * pair * stride), Neon::load(strip + second_row(pair) * stride)};
      interleave<8>(rows.halves);
      sums[pair][i % kStrips] = rows;
    }
  }

  CPU_OPS_INLINE void store(float* to, Index stride) const {
    CPU_OPS_UNROLL
    for (int i = 0; i < kPairs * kStrips; ++i) {
      const int pair = i / kStrips;
      float* const strip = to + i % kStrips * kStripColumns;
      Sum rows = sums[pair][i % kStrips];
      interleave<8>(rows.halves);
      write(strip + 2 * pair * stride, rows.halves[0]);
      if (2 * pair + 1 < kMr) write(strip + second_row(pair) * stride, rows.halves[1]);
    }
  }

  // Loads 8 bytes from each row of a pair, which is the A operand of both instructions.
  template <class Block>
  CPU_OPS_INLINE static uint8x16_t load_pair(Block a, int pair, int k) {
    if constexpr (Block::kIsInterleaved) return read<uint8x16_t>(a.at(2 * pair, k));
    return vcombine_u8(read<uint8x8_t>(a.at(2 * pair, k)), read<uint8x8_t>(a.at(second_row(pair), k)));
  }

 private:
  static constexpr Index second_row(int pair) { return min(2 * pair + 1, kMr - 1); }
};

// BFMMLA multiplies 2 rows x 4 values of K by 4 values of K x 2 columns. A call of add() is one K step, so kCount is
// always 4.
template <int kMr, int kPanels>
struct BfmmlaAccumulators : MmlaAccumulators<kMr, kPanels * kPanel> {
  static constexpr int kUnrollK = 4;

  template <int kCount, class Block>
  CPU_OPS_INLINE void add(Block a, const BFloat16* b, Index b_stride) {
    // Holding B takes two registers for each strip, so this holds A whatever the shape.
    uint8x16_t pairs[BfmmlaAccumulators::kPairs];
    CPU_OPS_UNROLL
    for (int pair = 0; pair < this->kPairs; ++pair) pairs[pair] = this->load_pair(a, pair, 0);
    CPU_OPS_UNROLL
    for (int n = 0; n < this->kColumns; n += kStripColumns) {
      const BFloat16* const strip = b + n / kPanel * b_stride + n % kPanel * kUnrollK;
      Subvector halves[] = {read<Subvector>(strip), read<Subvector>(strip + 2 * kUnrollK)};
      Neon::pair_up(halves[0], halves[1]);
      CPU_OPS_UNROLL
      for (int i = 0; i < 2 * this->kPairs; ++i) {
        asm volatile("bfmmla %0.4s, %1.8h, %2.8h"
                     : "+w"(this->sums[i / 2][n / kStripColumns].halves[i % 2])
                     : "w"(pairs[i / 2]), "w"(halves[i % 2]));
      }
    }
  }
};

// SMMLA multiplies 2 rows x 8 values of K by 8 values of K x 2 columns. So the four vectors of a strip are two halves
// of its first 8 values of K, and two of the other 8.
template <int kBits, int kMr>
struct SmmlaAccumulators : MmlaAccumulators<kMr, strip_kernel_columns(kMr)>, StripOperands<kBits, kMr, /*kDepth=*/8> {
  static constexpr int kAStep = 8;

  using Scaled = typename SmmlaAccumulators::MmlaAccumulators;

  template <class Block>
  CPU_OPS_INLINE void add(Block a, Rows<const std::byte> b, Prefetcher& ahead) {
    constexpr int kPairs = SmmlaAccumulators::kPairs;
    this->template add_strips<2 * kPairs>(
        b.data, ahead,
        [&](int k, int i) CPU_OPS_INLINE_LAMBDA { return this->load_pair(a, i % kPairs, k + i / kPairs * kAStep); },
        [&](int i, uint8x16_t rows, int s, const Strip& strip) CPU_OPS_INLINE_LAMBDA {
          CPU_OPS_UNROLL
          for (int half = 0; half < 2; ++half) {
            asm volatile("smmla %0.4s, %1.16b, %2.16b"
                         : "+w"(this->sums[i % kPairs][s].halves[half])
                         : "w"(rows), "w"(strip.vectors[i / kPairs * 2 + half]));
          }
        });
  }
};

// A single row would leave half of each accumulator unused. So it is multiplied as the upper row of a pair by the first
// two columns of a strip, and as the lower row by the last two, with zeros as its partner. Both then add to one
// register, which is the strip's four columns in order.
template <int kBits>
struct SmmlaRowAccumulators : VectorAccumulators<Neon, 1, 1>, StripOperands<kBits, 1, /*kDepth=*/8> {
  static constexpr int kAStep = 8;
  using Scaled = VectorAccumulators;

  template <class Block>
  CPU_OPS_INLINE void add(Block a, Rows<const std::byte> b, Prefetcher& ahead) {
    // Operand i goes with vector i of a strip. A load of 8 bytes clears the rest of its register. With intrinsics, GCC
    // either does not pair these loads, or clears those halves again.
    static_assert(quantized::kChunk == 2 * kStripK);
    uint8x16_t operands[2][4];
    const auto* const chunk = reinterpret_cast<const std::byte(*)[quantized::kChunk]>(a.at(0, 0));
    asm("ldp %d0, %d1, [%4]\n\t"
        "ldp %d2, %d3, [%4, #16]"
        : "=w"(operands[0][0]), "=w"(operands[0][2]), "=w"(operands[1][0]), "=w"(operands[1][2])
        : "r"(chunk), "m"(*chunk));
    CPU_OPS_UNROLL
    for (auto& four : operands) {
      four[1] = vextq_u8(four[0], four[0], 8);
      four[3] = vextq_u8(four[2], four[2], 8);
    }
    const auto load_a = [&](int k, int i) CPU_OPS_INLINE_LAMBDA { return operands[k / kStripK][i]; };
    this->template add_strips<4>(
        b.data, ahead, load_a, [&](int i, uint8x16_t rows, int s, const Strip& strip) CPU_OPS_INLINE_LAMBDA {
          asm volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums[0][s]) : "w"(rows), "w"(strip.vectors[i]));
        });
  }
};

// With a k_multiple of 4, each vector of a panel is 2 columns by 4 values of K, which is the B operand of BFMMLA.
//
// A single row wastes half of each BFMMLA, but BFDOT would need as many instructions for it.
struct NeonBf16 : NeonDotprod {
  static constexpr Features kNeeds = {.hwcap = kArmAsimd | kArmDotProduct, .hwcap2 = kArmBf16 | kArmI8mm};

  using PackedA = BFloat16;
  static constexpr int kKMultiple = 4;
  static constexpr int kRowMultiple = 2;

  static constexpr bool kInterleavesA = true;
  static constexpr int kBytesPerPrefetch = 512;

  // 6x16 is 3 pairs of rows x 8 pairs of columns = 24 accumulators, + 3 of A + 2 of B = 29 of the 32 registers.
  static constexpr int kNrPanels[] = {2, 2, 1, 1, 1, 1};

  using Neon::store;

  CPU_OPS_INLINE static void store(BFloat16* to, Floats x) {
    Halves rounded;
    asm("bfcvtn %0.4h, %1.4s" : "=w"(rounded) : "w"(x));
    write(to, rounded);
  }

  CPU_OPS_INLINE static void store_a(BFloat16* to, Floats x) { store(to, x); }

  template <class T, int kMr, int kPanels>
  using Accumulators = BfmmlaAccumulators<kMr, kPanels>;

  template <int kBits, int kMr, int kPanels>
  using Int8Accumulators = std::conditional_t<kMr == 1, SmmlaRowAccumulators<kBits>, SmmlaAccumulators<kBits, kMr>>;
};

}  // namespace
}  // namespace cpu_ops
