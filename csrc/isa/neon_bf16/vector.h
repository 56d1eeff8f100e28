// NEON with BF16 and I8MM: Graviton 3 and later, and AmpereOne. Apple's M2 and later can run it, but do not choose it.
#pragma once

#include "isa/neon_dotprod/vector.h"

namespace cpu_ops {
namespace {

// The accumulators of a microkernel are in strips of this many columns.
inline constexpr int kStripColumns = 4;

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

  // As in VectorAccumulators. A row set is a pair of rows, and a column set a pair of columns.
  static constexpr int kRowSets = kPairs;
  static constexpr int kColumnSets = 2 * kStrips;
  CPU_OPS_INLINE Floats& at(int r, int j) { return sums[r][j / 2].halves[j % 2]; }
  CPU_OPS_INLINE static Floats of_columns(const float* values, int j) { return twice<8>(values, j); }
  CPU_OPS_INLINE static Floats of_rows(const float* values, int r) { return twice<4>(values, r); }
  CPU_OPS_INLINE void load_panels(Rows<float> c, Index /*panels*/) { load(c.data, c.stride, /*accumulate=*/true); }
  CPU_OPS_INLINE void store_panels(Rows<float> c, Index /*panels*/) const { store(c.data, c.stride); }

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

  // Pair number `pair` of the values, with each item of kItemBytes repeated.
  template <int kItemBytes>
  CPU_OPS_INLINE static Floats twice(const float* values, int pair) {
    const Floats four = Neon::load(values + pair / 2 * 4);
    return pair % 2 == 0 ? zip<kItemBytes, false>(four, four) : zip<kItemBytes, true>(four, four);
  }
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

// For the quantised GEMM. Both instructions multiply 2 rows x 2 words by 2 words x 2 columns, so a word of B that is
// paired as in CodeOrder is an operand: step 2i + h of vector v is columns 4v + 2h and the next, for steps 2i and 2i
// + 1.
template <class Dot>
CPU_OPS_INLINE void multiply_matrices(Neon::Floats& sum, uint8x16_t rows, Neon::Bits columns) {
  if constexpr (Dot::kIsInteger) {
    asm volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(rows), "w"(columns));
  } else {
    asm volatile("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(rows), "w"(columns));
  }
}

// Calls use(column set, word) for K steps `step` and `step + 1` of B, in an order that lets the compiler pair loads.
template <int kVectors, class B, class Use>
CPU_OPS_INLINE void for_each_paired_word(const B& b, int step, Use use) {
  CPU_OPS_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    const int v = i / 2 * 2;
    const Neon::Bits left = b.template word<true>(step + i % 2, v);
    const Neon::Bits right = b.template word<true>(step + i % 2, v + 1);
    Neon::pair_up(left, right);
    use(2 * v + i % 2, left);
    use(2 * v + 2 + i % 2, right);
  }
}

template <class Dot, int kMr, int kWidth>
struct MmlaTile : MmlaAccumulators<kMr, kWidth> {
  using Block = typename MmlaTile::MmlaAccumulators;
  static constexpr int kHeldVectors = kMr <= 4 ? 8 : 6;  // Beside the pairs of rows, 4 vectors of B and a mask.

  CPU_OPS_INLINE MmlaTile(const float* terms, const float* /*factors*/) {
    quantized::start_sums<Dot, kMr>(*this, terms);
  }

  template <int kSteps, class A, class B>
  CPU_OPS_INLINE void add(A a, const B& b, int first, Prefetcher& ahead) {
    ahead.step_along_row();
    CPU_OPS_UNROLL
    for (int step = 0; step < kSteps; step += 2) {
      uint8x16_t pairs[Block::kPairs];
      CPU_OPS_UNROLL
      for (int pair = 0; pair < Block::kPairs; ++pair) {
        pairs[pair] = Block::load_pair(a, pair, step);
        if (pair % 2 == 1) Neon::pair_up(pairs[pair - 1], pairs[pair]);
      }
      for_each_paired_word<Block::kStrips>(b, first + step, [&](int j, Neon::Bits word) CPU_OPS_INLINE_LAMBDA {
        CPU_OPS_UNROLL
        for (int pair = 0; pair < Block::kPairs; ++pair) multiply_matrices<Dot>(this->at(pair, j), pairs[pair], word);
      });
    }
  }

  CPU_OPS_INLINE Block finish() { return *this; }
};

// A single row would leave half of each accumulator unused. So it is multiplied as the upper row of a pair by the first
// two columns of a strip, and as the lower row by the last two, with zeros as its partner. Both then add to one
// register, which is the strip's four columns in order.
template <class Dot>
struct MmlaRowTile : VectorAccumulators<Neon, 1, 1> {
  using Block = VectorAccumulators;
  static constexpr int kHeldVectors = 4;

  CPU_OPS_INLINE MmlaRowTile(const float* terms, const float* /*factors*/) {
    quantized::start_sums<Dot, 1>(*this, terms);
  }

  template <int kSteps, class A, class B>
  CPU_OPS_INLINE void add(A a, const B& b, int first, Prefetcher& /*ahead*/) {
    [&]<int... kAt>(std::integer_sequence<int, kAt...> /*fours*/) CPU_OPS_INLINE_LAMBDA {
      (add_four_steps<4 * kAt>(a.data, b, first), ...);
    }(std::make_integer_sequence<int, kSteps / 4>());
  }

  template <int kStep, class B>
  CPU_OPS_INLINE void add_four_steps(const std::uint32_t* a, const B& b, int first) {
    // A load of 8 bytes clears the rest of its register. With intrinsics, GCC either does not pair these loads, or
    // clears those halves again.
    uint8x16_t upper[2];
    asm("ldp %d0, %d1, [%2, %3]"
        : "=w"(upper[0]), "=w"(upper[1])
        : "r"(a), "i"(4 * kStep), "m"(*reinterpret_cast<const std::uint32_t (*)[4]>(a + kStep)));
    CPU_OPS_UNROLL
    for (int i = 0; i < 2; ++i) {
      const uint8x16_t lower = vextq_u8(upper[i], upper[i], 8);
      for_each_paired_word<kVectors>(b, first + kStep + 2 * i, [&](int j, Neon::Bits word) CPU_OPS_INLINE_LAMBDA {
        multiply_matrices<Dot>(sums[0][j / 2], j % 2 == 0 ? upper[i] : lower, word);
      });
    }
  }

  CPU_OPS_INLINE Block finish() { return *this; }
};

template <class Dot, int kWideRows>
struct MmlaTiles : quantized::ArmTiles<Dot, kWideRows> {
  static constexpr int kRowMultiple = 2;
  static constexpr int kAWords = 2;
  static constexpr bool kPairsQuads = true;

  template <int kMr, int kPanels>
  using Tile = std::conditional_t<kMr == 1, MmlaRowTile<Dot>, MmlaTile<Dot, kMr, MmlaTiles::tile_columns(kMr)>>;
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

  template <class Dot, quantized::Case kCase>
  static consteval auto quantized_tiles() {
    using namespace quantized;
    constexpr int kWideRows = wide_rows<Dot>(kCase);
    return std::conditional_t<kCase.codes == Codes::k12Bit, LaneTiles<Dot, kWideRows>, MmlaTiles<Dot, kWideRows>>();
  }
};

}  // namespace
}  // namespace cpu_ops
