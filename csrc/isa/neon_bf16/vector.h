// NEON with BF16 and I8MM: Graviton 3 and later, AmpereOne, and Apple's M2 and later.
#pragma once

#include "isa/neon_dotprod/vector.h"
#include "kernels/formats/quantized/int8_accumulators.h"

namespace cpu_ops {
namespace {

// The accumulators of the matrix instructions BFMMLA and SMMLA. Each register holds a 2x2 block of C:
//
//   | row 0, column 0 | row 0, column 1 | row 1, column 0 | row 1, column 1 |
//
// load() and store() convert from and to the rows of C. If MR is odd, the last row is paired with itself, so it is
// computed twice and stored once.
template <int kMr, int kPanels>
struct MmlaAccumulators {
  using Floats = Neon::Floats;
  static constexpr int kPairs = (kMr + 1) / 2;           // Pairs of rows.
  static constexpr int kVectors = kPanels * kPanel / 2;  // Pairs of columns.

  Floats sums[kPairs][kVectors];

  CPU_OPS_INLINE void load(const float* from, Index stride, bool accumulate) {
    CPU_OPS_UNROLL
    for (int i = 0; i < kPairs * kVectors; ++i) sums[i / kVectors][i % kVectors] = Floats{};
    if (!accumulate) return;
    CPU_OPS_UNROLL
    for (int i = 0; i < kPairs * kVectors; i += 2) {
      const int pair = i / kVectors;
      const int v = i % kVectors;
      Floats rows[] = {Neon::load(from + 2 * pair * stride + 2 * v),
                       Neon::load(from + second_row(pair) * stride + 2 * v)};
      interleave<8>(rows);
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
      interleave<8>(rows);
      write(to + 2 * pair * stride + 2 * v, rows[0]);
      if (2 * pair + 1 < kMr) write(to + second_row(pair) * stride + 2 * v, rows[1]);
    }
  }

  // Loads 8 bytes from each row of a pair, which is the A operand of both instructions.
  CPU_OPS_INLINE static uint8x16_t load_pair(const void* a, Index stride_bytes, int pair) {
    const auto* const bytes = static_cast<const std::uint8_t*>(a);
    return vcombine_u8(read<uint8x8_t>(bytes + 2 * pair * stride_bytes),
                       read<uint8x8_t>(bytes + second_row(pair) * stride_bytes));
  }

 private:
  static constexpr Index second_row(int pair) { return min(2 * pair + 1, kMr - 1); }
};

// BFMMLA multiplies 2 rows x 4 values of K by 4 values of K x 2 columns. An iteration is one K step, so kCount is
// always 4.
template <int kMr, int kPanels>
struct BfmmlaAccumulators : MmlaAccumulators<kMr, kPanels> {
  static constexpr int kUnrollK = 4;

  template <int kCount>
  CPU_OPS_INLINE void add(const BFloat16* a, Index a_stride, const BFloat16* b, Index b_stride) {
    add_outer_product(
        this->sums,
        [=](int pair) CPU_OPS_INLINE_LAMBDA { return BfmmlaAccumulators::load_pair(a, 2 * a_stride, pair); },
        [=](int v) CPU_OPS_INLINE_LAMBDA {
          return read<Subvector>(b + v / (kPanel / 2) * b_stride + v % (kPanel / 2) * 2 * kUnrollK);
        },
        [](auto sum, uint8x16_t rows, Subvector columns) CPU_OPS_INLINE_LAMBDA {
          asm volatile("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(rows), "w"(columns));
          return sum;
        });
  }
};

// SMMLA multiplies 2 rows x 8 values of K by 8 values of K x 2 columns. Its B operand is a zip of two vectors of quads,
// so it reads the same layout as SDOT, which is used for a single row.
template <int kBits, int kMr, int kPanels>
struct SmmlaAccumulators : MmlaAccumulators<kMr, kPanels> {
  using PackedA = std::int8_t;
  static constexpr int kUnrollK = 8;

  CPU_OPS_INLINE void add(Rows<const std::byte> a, Rows<const std::byte> b, Prefetcher& ahead) {
    CPU_OPS_UNROLL
    for (int step = 0; step < (kPanels * kBits + 4) / 8; ++step) ahead.step();
    add_outer_product(
        this->sums,
        [=](int pair) CPU_OPS_INLINE_LAMBDA { return SmmlaAccumulators::load_pair(a.data, a.stride, pair); },
        [=](int v) CPU_OPS_INLINE_LAMBDA {
          const std::byte* const codes = b.data + v / (kPanel / 2) * b.stride;
          const int column = v % (kPanel / 2) / 2 * 4;
          const Subvector first = quantized::load_quads<Subvector, kBits>(codes, column, 0);
          const Subvector second = quantized::load_quads<Subvector, kBits>(codes, column, 1);
          return v % 2 == 0 ? zip<4, false>(first, second) : zip<4, true>(first, second);
        },
        [](auto sum, uint8x16_t rows, Subvector columns) CPU_OPS_INLINE_LAMBDA {
          asm volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(rows), "w"(columns));
          return sum;
        });
  }
};

// With a k_multiple of 4, each vector of a panel is 2 columns by 4 values of K, which is the B operand of BFMMLA.
//
// A single row uses BFDOT instead, since BFMMLA would waste half of its work. The architecture defines BFMMLA as two
// BFDOT steps in rising order of K, so a row gets the same bits from both.
struct NeonBf16 : NeonDotprod {
  static constexpr Features kNeeds = {.hwcap = kArmAsimd | kArmDotProduct, .hwcap2 = kArmBf16 | kArmI8mm};

  using PackedA = BFloat16;
  static constexpr int kKMultiple = 4;
  static constexpr int kRowMultiple = 2;

  // 6x16 is 3 pairs of rows x 8 pairs of columns = 24 accumulators, + 3 of A + 1 of B = 28 of the 32 registers. The
  // int8 microkernels keep NeonDotprod's shapes, which are the same.
  static constexpr int kNrPanels[] = {4, 2, 1, 1, 1, 1};

  using Neon::store;

  CPU_OPS_INLINE static void store(BFloat16* to, Floats x) {
    Halves rounded;
    asm("bfcvtn %0.4h, %1.4s" : "=w"(rounded) : "w"(x));
    write(to, rounded);
  }

  CPU_OPS_INLINE static void store_a(BFloat16* to, Floats x) { store(to, x); }

  // The next three functions make BroadcastAccumulators use BFDOT, for a single row. load_b() separates the first two
  // values of K of four columns from their last two, and accumulate() has one BFDOT for each.
  CPU_OPS_INLINE static Halves load_a(const BFloat16* from) { return read<Halves>(from); }

  template <int kAccumulators>
  CPU_OPS_INLINE static uint32x4x2_t load_b(const BFloat16* from, int v) {
    return vld2q_u32(reinterpret_cast<const std::uint32_t*>(from + v * kLanes * kKMultiple));
  }

  CPU_OPS_INLINE static Floats accumulate(Floats sum, Halves a, uint32x4x2_t b) {
    asm volatile("bfdot %0.4s, %2.8h, %1.2h[0]" : "+w"(sum) : "w"(a), "w"(b.val[0]));
    asm volatile("bfdot %0.4s, %2.8h, %1.2h[1]" : "+w"(sum) : "w"(a), "w"(b.val[1]));
    return sum;
  }

  template <class T, int kMr, int kPanels>
  using Accumulators =
      std::conditional_t<kMr == 1, BroadcastAccumulators<NeonBf16, T, kMr, kPanels>, BfmmlaAccumulators<kMr, kPanels>>;

  template <int kBits, int kMr, int kPanels>
  using Int8Accumulators = std::conditional_t<kMr == 1, quantized::ByteDotAccumulators<NeonBf16, kBits, kMr, kPanels>,
                                              SmmlaAccumulators<kBits, kMr, kPanels>>;
};

}  // namespace
}  // namespace cpu_ops
