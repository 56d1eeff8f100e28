// VSX with the matrix unit (MMA) of Power ISA 3.1: POWER10 and POWER11.
#pragma once

#include "isa/vsx/vector.h"

namespace cpu_ops {
namespace {

struct TwoVectors {
  Subvector at[2];
};

// Loads 32 bytes with one instruction.
CPU_OPS_INLINE TwoVectors load_two(const void* from) {
  using AnyPair [[gnu::may_alias]] = __vector_pair;
  __vector_pair pair = *static_cast<const AnyPair*>(from);
  asm volatile(""
               : "+v"(pair));  // Keeps it in the upper 32 registers. In the lower ones, GCC evicts accumulators for it.
  TwoVectors two;
  __builtin_vsx_disassemble_pair(two.at, &pair);
  return two;
}

// The matrix unit has 8 accumulators, each a 4x4 block of C. One instruction adds the outer product of two vectors to
// one of them. The first vector has a 32-bit word for each of 4 rows, and the second a word for each of 4 columns. A
// word is one K step: one float32, two bfloat16, or four bytes.
//
// If MR is not a multiple of 4, the missing rows are computed from whatever the operand holds, and are not stored.
template <int kMr, int kPanels>
struct MmaAccumulators {
  using Floats = Vsx::Floats;
  using Bytes = __vector unsigned char;
  static constexpr int kColumns = kPanels * kPanel;
  static constexpr int kRowSets = (kMr + 3) / 4;         // Accumulators along M.
  static constexpr int kVectors = kPanels * kPanel / 4;  // Accumulators along N.
  static_assert(kRowSets * kVectors <= 8);

  __vector_quad sums[kRowSets * kVectors];

  CPU_OPS_INLINE void load(const float* from, Index stride, bool accumulate) {
    if (!accumulate) {
      CPU_OPS_UNROLL
      for (int i = 0; i < kRowSets * kVectors; ++i) __builtin_mma_xxsetaccz(&sums[i]);
      return;
    }
    CPU_OPS_UNROLL
    for (int i = 0; i < kRowSets * kVectors; ++i) {
      const auto at = [&](int r) CPU_OPS_INLINE_LAMBDA {
        return read<Bytes>(from + row(i / kVectors, r) * stride + i % kVectors * 4);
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

  // Returns kWords words of each row of A, which is 1 or 4, as operands: words[word][row set]. A word is kWordK values.
  //
  // Row-major A has to be transposed for that. For 4 rows and 4 words it takes 8 permutes, which run beside the work of
  // the matrix unit.
  template <int kWords, int kWordK, class Block>
  CPU_OPS_INLINE static void load_words(Block a, Subvector (&words)[kWords][kRowSets]) {
    CPU_OPS_UNROLL
    for (int row_set = 0; row_set < kRowSets; ++row_set) {
      Subvector four[4];
      CPU_OPS_UNROLL
      for (int i = 0; i < 4; ++i) {
        if constexpr (Block::kIsInterleaved) {
          four[i] = read<Subvector>(a.at(4 * row_set, min(i, kWords - 1) * kWordK));
        } else {
          const auto* const from = a.at(row(row_set, i), 0);
          four[i] = kWords == 4 ? read<Subvector>(from) : read<std::uint32_t>(from) + Subvector{};
        }
      }
      if constexpr (!Block::kIsInterleaved) interleave<4>(four);
      CPU_OPS_UNROLL
      for (int word = 0; word < kWords; ++word) words[word][row_set] = four[word];
    }
  }

  // Calls add(accumulator, a word of 4 rows, that word of 4 columns) on the accumulators of vectors v and v + 1.
  template <class Add>
  CPU_OPS_INLINE void add_word(const Subvector (&rows)[kRowSets], int v, TwoVectors columns, Add add) {
    CPU_OPS_UNROLL
    for (int i = 0; i < 2 * kRowSets; ++i) {
      add(&sums[i / 2 * kVectors + v + i % 2], bit_cast<Bytes>(rows[i / 2]), bit_cast<Bytes>(columns.at[i % 2]));
    }
  }

 private:
  static constexpr Index row(int row_set, int r) { return min(4 * row_set + r, kMr - 1); }
};

// Adds the outer product of two vectors of words, whose elements are of type Element. Bytes of A are signed, and those
// of B unsigned.
template <class Element>
struct AddOuterProduct {
  using Bytes = __vector unsigned char;

  CPU_OPS_INLINE void operator()(__vector_quad* sum, Bytes rows, Bytes columns) const {
    if constexpr (std::is_same_v<Element, float>) __builtin_mma_xvf32gerpp(sum, rows, columns);
    if constexpr (std::is_same_v<Element, BFloat16>) __builtin_mma_xvbf16ger2pp(sum, rows, columns);
    if constexpr (std::is_same_v<Element, std::int16_t>) __builtin_mma_xvi16ger2pp(sum, rows, columns);
    if constexpr (std::is_same_v<Element, std::int8_t>) __builtin_mma_xvi8ger4pp(sum, rows, columns);
  }
};

// For float32 and float16, this widens B and uses xvf32gerpp. For bfloat16 it uses xvbf16ger2pp, on B as it is.
template <class V, class T, int kMr, int kPanels>
struct FloatMmaAccumulators : MmaAccumulators<kMr, kPanels> {
  using PackedA = typename V::PackedA;
  static constexpr int kUnrollK = kSubvectorBytes / sizeof(PackedA);

  template <int kCount, class Block>
  CPU_OPS_INLINE void add(Block a, const T* b, Index b_stride) {
    constexpr int kWords = kCount / V::kKMultiple;
    Subvector words[kWords][FloatMmaAccumulators::kRowSets];
    this->template load_words<kWords, V::kKMultiple>(a, words);
    CPU_OPS_UNROLL
    for (int word = 0; word < kWords; ++word) {
      CPU_OPS_UNROLL
      for (int n = 0; n < kPanels * kPanel; n += 8) {
        const T* const from = b + n / kPanel * b_stride + (word * kPanel + n % kPanel) * V::kKMultiple;
        this->add_word(words[word], n / 4, load_b(from), AddOuterProduct<PackedA>());
      }
    }
  }

 private:
  CPU_OPS_INLINE static TwoVectors load_b(const T* from) {
    if constexpr (std::is_same_v<T, PackedA>) return load_two(from);
    return {bit_cast<Subvector>(Vsx::load(from)), bit_cast<Subvector>(Vsx::load(from + 4))};
  }
};

// For the quantised GEMM. kernels/formats/quantized/tiles.h says what a tile is.
template <class Dot, int kMr>
struct MmaTile : MmaAccumulators<kMr, 1> {
  using Block = VectorAccumulators<Vsx, kMr, 1>;
  static constexpr int kHeldVectors = kMr <= 5 ? 8 : 0;  // The finished sums take 4 registers for each row.

  CPU_OPS_INLINE MmaTile(const float* /*terms*/, const float* /*factors*/) {
    this->load(nullptr, 0, /*accumulate=*/false);
  }

  template <int kSteps, class A, class B>
  CPU_OPS_INLINE void add(A a, const B& b, int first, Prefetcher& ahead) {
    ahead.step();
    CPU_OPS_UNROLL
    for (int step = 0; step < kSteps; ++step, a.advance(1)) {
      Subvector words[1][MmaTile::kRowSets];
      this->template load_words<1, 1>(a, words);
      CPU_OPS_UNROLL
      for (int v = 0; v < Block::kVectors; v += 2) {
        this->add_word(words[0], v, {b.word(first + step, v), b.word(first + step, v + 1)},
                       AddOuterProduct<typename Dot::Element>());
      }
    }
  }

  // The compiler keeps the array in registers.
  CPU_OPS_INLINE Block finish() {
    float rows[kMr * kPanel];
    this->store(rows, kPanel);
    Block sums;
    sums.load(rows, kPanel, /*accumulate=*/true);
    return sums;
  }
};

template <class Dot>
struct MmaTiles : quantized::TilesBase<Dot, 8, 1> {
  static constexpr int kRowMultiple = 4;
  static constexpr int kAWords = 1;

  // A single row would use a quarter of the matrix unit. Only bfloat16 has no other instruction that rounds alike.
  static constexpr bool uses_matrix_unit(Index mr) { return mr > 1 || std::is_same_v<typename Dot::Element, BFloat16>; }

  static constexpr bool starts_from_zero(Index mr) { return uses_matrix_unit(mr); }

  template <int kMr, int kPanels>
  using Tile = std::conditional_t<uses_matrix_unit(kMr), MmaTile<Dot, kMr>, quantized::BroadcastTile<Dot, 1, 1, 4>>;

  template <class B>
  static constexpr int prefetch_steps(Index mr) {
    return uses_matrix_unit(mr) ? 1 : B::kPrefetchSteps;
  }
};

// The vector type for float32 and float16. Float16 is widened, although the matrix unit can multiply it, because A
// would then be float16 too, and attention would have to round its softmax weights to that.
//
// xvf32gerpp does one FMA for each element. So the kernels that use Vsx::accumulate() instead give the
// same bits.
struct VsxMma : Vsx {
  static constexpr Features kNeeds = {.hwcap = kPowerVsx, .hwcap2 = kPowerIsa30 | kPowerIsa31 | kPowerMma};

  // 4x32 is 1 x 8 accumulators, and 8x16 is 2 x 4. Both use all 8, which occupy 32 of the 64 registers. The other 32
  // hold up to 8 vectors of transposed A, and B.
  static constexpr int kNrPanels[] = {2, 2, 2, 2, 1, 1, 1, 1};
  static constexpr int kRowMultiple = 4;

  template <class Dot, quantized::Case kCase>
  static consteval auto quantized_tiles() {
    return MmaTiles<Dot>();
  }

  template <class T, int kMr, int kPanels>
  using Accumulators = FloatMmaAccumulators<VsxMma, T, kMr, kPanels>;
};

// The vector type for bfloat16.
struct VsxMmaBf16 : VsxMma {
  using PackedA = BFloat16;
  static constexpr int kKMultiple = 2;
  static constexpr bool kInterleavesA = true;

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
