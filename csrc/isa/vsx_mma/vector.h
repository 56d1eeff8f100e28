// VSX with the matrix unit (MMA) of Power ISA 3.1: POWER10 and POWER11.
#pragma once

#include "isa/vsx/vector.h"
#include "kernels/formats/quantized/int8_accumulators.h"

namespace cpu_ops {
namespace {

// The matrix unit has 8 accumulators, each a 4x4 block of C. One instruction adds the outer product of two vectors to
// one of them. The first vector has a 32-bit word for each of 4 rows, and the second a word for each of 4 columns. A
// word is one K step: one float32, two bfloat16, or four bytes.
//
// If MR is not a multiple of 4, the missing rows repeat the last one, and are not stored.
template <int kMr, int kPanels>
struct MmaAccumulators {
  using Floats = Vsx::Floats;
  using Bytes = __vector unsigned char;
  static constexpr int kRowSets = (kMr + 3) / 4;         // Accumulators along M.
  static constexpr int kVectors = kPanels * kPanel / 4;  // Accumulators along N.
  static_assert(kRowSets * kVectors <= 8);

  __vector_quad sums[kRowSets * kVectors];

  CPU_OPS_INLINE void load(const float* from, Index stride, bool accumulate) {
    CPU_OPS_UNROLL
    for (int i = 0; i < kRowSets * kVectors; ++i) {
      const auto at = [&](int r) CPU_OPS_INLINE_LAMBDA {
        return accumulate ? read<Bytes>(from + row(i / kVectors, r) * stride + i % kVectors * 4) : Bytes{};
      };
      __builtin_mma_assemble_acc(&sums[i], at(3), at(2), at(1), at(0));
    }
  }

  CPU_OPS_INLINE void store(float* to, Index stride) {
    CPU_OPS_UNROLL
    for (int i = 0; i < kRowSets * kVectors; ++i) {
      Floats rows[4];
      __builtin_mma_disassemble_acc(rows, &sums[i]);
      CPU_OPS_UNROLL
      for (int r = 0; r < 4; ++r) {
        if (i / kVectors * 4 + r < kMr) write(to + row(i / kVectors, r) * stride + i % kVectors * 4, rows[r]);
      }
    }
  }

  // Adds the products of kWords words of each row of A, which is 1 or 4. For each word in turn, it calls
  // add(accumulator, that word of 4 rows, load_b(word, v)) on every accumulator. The stride of `a` is in bytes.
  //
  // A is row-major, so it has to be transposed here. For 4 rows and 4 words that takes 8 permutes, which run beside the
  // work of the matrix unit.
  template <int kWords, class LoadB, class Add>
  CPU_OPS_INLINE void add_words(Rows<const std::byte> a, LoadB load_b, Add add) {
    Subvector a_words[kRowSets][4];
    CPU_OPS_UNROLL
    for (int row_set = 0; row_set < kRowSets; ++row_set) {
      CPU_OPS_UNROLL
      for (int r = 0; r < 4; ++r) {
        const std::byte* const from = a.data + row(row_set, r) * a.stride;
        a_words[row_set][r] = kWords == 4 ? read<Subvector>(from) : read<std::uint32_t>(from) + Subvector{};
      }
      interleave<4>(a_words[row_set]);
    }
    CPU_OPS_UNROLL
    for (int word = 0; word < kWords; ++word) {
      CPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const auto b = bit_cast<Bytes>(load_b(word, v));
        CPU_OPS_UNROLL
        for (int row_set = 0; row_set < kRowSets; ++row_set)
          add(&sums[row_set * kVectors + v], bit_cast<Bytes>(a_words[row_set][word]), b);
      }
    }
  }

 private:
  static constexpr Index row(int row_set, int r) { return min(4 * row_set + r, kMr - 1); }
};

// For float32 and float16, this widens B and uses xvf32gerpp. For bfloat16 it uses xvbf16ger2pp, on B as it is.
template <class V, class T, int kMr, int kPanels>
struct FloatMmaAccumulators : MmaAccumulators<kMr, kPanels> {
  using PackedA = typename V::PackedA;
  using Bytes = __vector unsigned char;
  static constexpr int kUnrollK = max(kSubvectorBytes / sizeof(PackedA), kKPerPrefetch<T>);

  template <int kCount>
  CPU_OPS_INLINE void add(const PackedA* a, Index a_stride, const T* b, Index b_stride) {
    constexpr int kWords = kCount == kUnrollK ? 4 : 1;
    CPU_OPS_UNROLL
    for (int k = 0; k < kCount; k += kWords * V::kKMultiple) {
      this->template add_words<kWords>(
          {as_bytes(a + k), a_stride * kBytes<PackedA>},
          [=](int word, int v) CPU_OPS_INLINE_LAMBDA {
            const T* const from =
                b + v / 4 * b_stride + (k + word * V::kKMultiple) * kPanel + v % 4 * 4 * V::kKMultiple;
            return V::kKMultiple == 2 ? read<Bytes>(from) : bit_cast<Bytes>(Vsx::load(from));
          },
          [](__vector_quad* sum, Bytes rows, Bytes columns) CPU_OPS_INLINE_LAMBDA {
            if constexpr (V::kKMultiple == 2) {
              __builtin_mma_xvbf16ger2pp(sum, rows, columns);
            } else {
              __builtin_mma_xvf32gerpp(sum, rows, columns);
            }
          });
    }
  }
};

// xvi8ger4pp multiplies signed bytes of A by unsigned codes. A word of B is a quad.
template <int kBits, int kMr, int kPanels>
struct Int8MmaAccumulators : MmaAccumulators<kMr, kPanels> {
  using PackedA = std::int8_t;
  static constexpr int kUnrollK = 16;
  using Bytes = __vector unsigned char;

  CPU_OPS_INLINE void add(Rows<const std::byte> a, Rows<const std::byte> b, Prefetcher& ahead) {
    CPU_OPS_UNROLL
    for (int step = 0; step < kPanels * kBits / 4; ++step) ahead.step();
    this->template add_words<4>(
        a,
        [=](int word, int v) CPU_OPS_INLINE_LAMBDA {
          return quantized::load_quads<Subvector, kBits>(b.data + v / 4 * b.stride + word / 2 * kBits * kPanel,
                                                         v % 4 * 4, word % 2);
        },
        [](__vector_quad* sum, Bytes rows, Bytes columns)
            CPU_OPS_INLINE_LAMBDA { __builtin_mma_xvi8ger4pp(sum, rows, columns); });
  }
};

// The vector type for float32 and float16. Float16 is widened, although the matrix unit can multiply it, because A
// would then be float16 too, and attention would have to round its softmax weights to that.
//
// xvf32gerpp does one FMA for each element. So the kernels that use Vsx::accumulate() instead, on plain and on
// quantised weights, give the same bits.
struct VsxMma : Vsx {
  static constexpr Features kNeeds = {.hwcap = kPowerVsx, .hwcap2 = kPowerIsa30 | kPowerIsa31 | kPowerMma};

  // 4x32 is 1 x 8 accumulators, and 8x16 is 2 x 4. Both use all 8, which occupy 32 of the 64 registers. The other 32
  // hold up to 8 vectors of transposed A, and B.
  static constexpr int kNrPanels[] = {2, 2, 2, 2, 1, 1, 1, 1};
  static constexpr int kInt8NrPanels[] = {2, 2, 2, 2, 1, 1, 1, 1};
  static constexpr int kRowMultiple = 4;

  template <int kBits, int kMr, int kPanels>
  using Int8Accumulators = Int8MmaAccumulators<kBits, kMr, kPanels>;

  template <class T, int kMr, int kPanels>
  using Accumulators = FloatMmaAccumulators<VsxMma, T, kMr, kPanels>;
};

// The vector type for bfloat16.
struct VsxMmaBf16 : VsxMma {
  using PackedA = BFloat16;
  static constexpr int kKMultiple = 2;

  template <class T, int kMr, int kPanels>
  using Accumulators = FloatMmaAccumulators<VsxMmaBf16, T, kMr, kPanels>;

  CPU_OPS_INLINE static void store_a(BFloat16* to, Floats x) {
    Bits rounded;
    asm("xvcvspbf16 %x0, %x1" : "=wa"(rounded) : "wa"(x));
    store_as_uint16(to, rounded);
  }
};

}  // namespace
}  // namespace cpu_ops
