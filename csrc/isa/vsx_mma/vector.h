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

// For float32 and float16, this widens B and uses xvf32gerpp. For bfloat16 it uses xvbf16ger2pp, on B as it is.
template <class V, class T, int kMr, int kPanels>
struct FloatMmaAccumulators : MmaAccumulators<kMr, kPanels> {
  using PackedA = typename V::PackedA;
  using Bytes = __vector unsigned char;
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
        this->add_word(words[word], n / 4, load_b(from),
                       [](__vector_quad* sum, Bytes rows, Bytes columns) CPU_OPS_INLINE_LAMBDA {
                         if constexpr (V::kKMultiple == 2) {
                           __builtin_mma_xvbf16ger2pp(sum, rows, columns);
                         } else {
                           __builtin_mma_xvf32gerpp(sum, rows, columns);
                         }
                       });
      }
    }
  }

 private:
  CPU_OPS_INLINE static TwoVectors load_b(const T* from) {
    if constexpr (std::is_same_v<T, PackedA>) return load_two(from);
    return {bit_cast<Subvector>(Vsx::load(from)), bit_cast<Subvector>(Vsx::load(from + 4))};
  }
};

// xvi8ger4pp multiplies signed bytes of A by unsigned codes. A word of B is a quad.
template <int kBits, int kMr, int kPanels>
struct Int8MmaAccumulators : MmaAccumulators<kMr, kPanels>, quantized::Int8Operands<Vsx, kBits> {
  using Bytes = __vector unsigned char;
  static constexpr int kAStep = 4;
  static constexpr int kUnrollK = quantized::kChunk;
  static constexpr int kKPerPrefetch = kUnrollK * kPanels;
  static constexpr bool kHasSymmetricPath = true;
  static constexpr int kSpareRegisters = 8;
  using Scaled = VectorAccumulators<Vsx, kMr, kPanels>;

  template <class Block>
  CPU_OPS_INLINE void add(Block a, Rows<const std::byte> b, Prefetcher& ahead) {
    ahead.step();
    CPU_OPS_UNROLL
    for (int k = 0; k < kUnrollK; k += 8, a.advance(8), b.data += kBits * kPanel) {
      Subvector words[2][Int8MmaAccumulators::kRowSets];
      this->template load_words<2, kAStep>(a, words);
      CPU_OPS_UNROLL
      for (int n = 0; n < kPanels * kPanel; n += 8) {
        const std::byte* const codes = b.data + n / kPanel * b.stride + n % kPanel * 4;
        TwoVectors halves[] = {load_two(codes), {}};
        if constexpr (kBits == 8) {
          halves[1] = load_two(codes + 4 * kPanel);
        } else {
          halves[1] = {high_nibbles(halves[0].at[0]), high_nibbles(halves[0].at[1])};
          halves[0] = {halves[0].at[0] & 0x0f0f0f0f, halves[0].at[1] & 0x0f0f0f0f};
        }
        CPU_OPS_UNROLL
        for (int word = 0; word < 2; ++word) {
          this->add_word(words[word], n / 4, halves[word],
                         [](__vector_quad* sum, Bytes rows, Bytes columns)
                             CPU_OPS_INLINE_LAMBDA { __builtin_mma_xvi8ger4pp(sum, rows, columns); });
        }
      }
    }
  }

 private:
  // Power can shift bytes, so this needs no mask.
  CPU_OPS_INLINE static Subvector high_nibbles(Subvector x) { return bit_cast<Subvector>(bit_cast<Bytes>(x) >> 4); }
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
