// The accumulators of the int8 microkernels. Their sums are int32, but are kept as the bits of floats, so that they can
// use the loads and stores of the float accumulators, and the same buffers.
//
// An ISA uses one of the three kinds here, unless it defines a member template Int8Accumulators<code bits, MR, panels>.
// Beside load(), store() and kColumns, each kind has the members of Int8Operands, and these:
//
//   kUnrollK             how many values of K one call of add() takes
//   add(a, b, ahead)     adds their products, and steps the prefetcher as kKPerPrefetch says
//
// `a` is one of the blocks of gemm/a_order.h, of bytes. The stride of `b` is in bytes too, from panel to panel.
#pragma once

#include "kernels/formats/quantized/codes.h"
#include "kernels/gemm/accumulators.h"

namespace cpu_ops::quantized {
namespace {

// How a kind of accumulators wants A and B, and how its GEMM runs. A kind hides the members that it needs otherwise.
// All but kKPerPrefetch and kSpareRegisters must be the same for every shape.
template <class V, int kBits>
struct Int8Operands {
  using PackedA = std::int8_t;
  static constexpr int kAStep = 0;  // If it is above 0, A is interleaved in steps of this many values of K.

  static constexpr CodeOrder kCodeOrder = kQuadOrder;
  static constexpr int kCodeOffset = kBits == 4 ? kInt4Offset : V::kInt8Offset;

  // Unpacking may leave each code shifted left by this many bits, and the sums with it.
  static constexpr int kCodeShift = 0;

  // The prefetcher takes one step for this many values of K of each panel.
  static constexpr int kKPerPrefetch = Prefetcher::kStepBytes / (kPanel * kBits / 8);

  // Whether the ISA has the microkernels of int8_symmetric.h too. The accumulators then need a member type Scaled: the
  // float accumulators of the same shape in which the scaled groups are summed.
  static constexpr bool kHasSymmetricPath = false;

  // How many vectors of Scaled can stay in registers during the inner loop. The others are kept in memory.
  static constexpr int kSpareRegisters = 0;
};

// The body of add() for all three kinds. It covers kUnrollK values of K.
//
// Eight values of K of a row of A are kWords words of 32 bits. For each word, load_b(codes, column, word) returns the
// matching codes of one vector of columns, and add(sum, a, b, is_first) returns the updated accumulator. `is_first` is
// true for the first word of the call.
template <class V, int kBits, int kUnrollK, int kWords, int kMr, int kVectors, class LoadB, class Add>
CPU_OPS_INLINE void add_int8_products(typename V::Floats (&sums)[kMr][kVectors], RowMajorBlock<std::byte> a,
                                      Rows<const std::byte> b, Prefetcher& ahead, LoadB load_b, Add add) {
  constexpr int kPerPanel = kPanel / V::kLanes;
  CPU_OPS_UNROLL
  for (int k = 0; k < kUnrollK; k += 8, a.advance(4 * kWords), b.data += kBits * kPanel) {
    // Eight values of K of a panel are one step of the prefetcher in int8, and half of one in int4.
    CPU_OPS_UNROLL
    for (int p = 0; p < kVectors / kPerPanel; ++p) {
      if (kBits == 8 || (p + k / 8) % 2 == 0) ahead.step();
    }
    CPU_OPS_UNROLL
    for (int word = 0; word < kWords; ++word) {
      // Two words may need the same bytes of B. This barrier makes GCC load them again. Otherwise it would keep them in
      // registers, and spill accumulators to make room.
      asm volatile("" ::: "memory");
      add_outer_product(
          sums, [&](int r) CPU_OPS_INLINE_LAMBDA { return V::load_a_word(a.at(r, 4 * word)); },
          [&](int v) CPU_OPS_INLINE_LAMBDA {
            return load_b(b.data + v / kPerPanel * b.stride, v % kPerPanel * V::kLanes, word);
          },
          [&](auto sum, auto x, auto codes) CPU_OPS_INLINE_LAMBDA { return add(sum, x, codes, k + word == 0); });
    }
  }
}

// For an ISA that has a dot product of four bytes, such as vpdpbusd, sdot or vmsummbm.
template <class V, int kBits, int kMr, int kPanels>
struct ByteDotAccumulators : VectorAccumulators<V, kMr, kPanels>, Int8Operands<V, kBits> {
  static constexpr int kUnrollK = 8;

  CPU_OPS_INLINE void add(RowMajorBlock<std::byte> a, Rows<const std::byte> b, Prefetcher& ahead) {
    add_int8_products<V, kBits, kUnrollK, 2>(
        this->sums, a, b, ahead,
        [](const std::byte* codes, int column, int word)
            CPU_OPS_INLINE_LAMBDA { return load_quads<typename V::Bits, kBits>(codes, column, word); },
        [](auto sum, auto x, auto codes, bool)
            CPU_OPS_INLINE_LAMBDA { return V::template dot_bytes<kBits>(sum, x, codes); });
  }
};

// For int8 codes on x86 without VNNI. Its byte multiply, vpmaddubsw, adds two products in int16 and saturates, so it
// would not be exact. Both sides are widened to int16 instead, for vpmaddwd: a mask gives a quad's bytes 0 and 2, and a
// shift its bytes 1 and 3.
template <class V, int kMr, int kPanels>
struct Int16DotAccumulators : VectorAccumulators<V, kMr, kPanels>, Int8Operands<V, 8> {
  using PackedA = std::int16_t;  // To match, quantize_a() stores each four values of K in the order 0, 2, 1, 3.
  static constexpr int kUnrollK = 8;

  CPU_OPS_INLINE void add(RowMajorBlock<std::byte> a, Rows<const std::byte> b, Prefetcher& ahead) {
    using Shorts = Lanes<std::uint16_t, 2 * V::kLanes>;
    add_int8_products<V, 8, kUnrollK, 4>(
        this->sums, a, b, ahead,
        [](const std::byte* codes, int column, int word) CPU_OPS_INLINE_LAMBDA {
          const auto quads = bit_cast<Shorts>(load_quads<typename V::Bits, 8>(codes, column, word / 2));
          return bit_cast<typename V::Bits>(word % 2 == 0 ? quads & 0xff : quads >> 8);
        },
        [](auto sum, auto x, auto codes, bool) CPU_OPS_INLINE_LAMBDA { return V::dot_int16(sum, x, codes); });
  }
};

// For int4 codes on x86 without VNNI. Their products are so small that vpmaddubsw cannot saturate, and a whole chunk
// can be summed in int16. Those int16 sums take up the registers. So the int32 sums stay in memory, and are updated
// once for each chunk.
template <class V, int kMr, int kPanels>
struct Int4ChunkAccumulators : VectorAccumulators<V, kMr, kPanels>, Int8Operands<V, 4> {
  using Bits = typename V::Bits;
  static constexpr int kUnrollK = kChunk;

  // A column has two int16 sums, and each gets half of a chunk's products.
  static_assert(kChunk / 2 * 15 * 128 <= INT16_MAX);

  CPU_OPS_INLINE void add(RowMajorBlock<std::byte> a, Rows<const std::byte> b, Prefetcher& ahead) {
    constexpr int kVectors = Int4ChunkAccumulators::kVectors;
    VectorAccumulators<V, kMr, kPanels> chunk;
    chunk.load(nullptr, 0, /*accumulate=*/false);
    add_int8_products<V, 4, kUnrollK, 2>(
        chunk.sums, a, b, ahead,
        [](const std::byte* codes, int column, int word)
            CPU_OPS_INLINE_LAMBDA { return load_quads<Bits, 4>(codes, column, word); },
        [](auto sum, auto x, auto codes, bool is_first) CPU_OPS_INLINE_LAMBDA {
          return is_first ? V::multiply_byte_pairs(x, codes) : V::dot_byte_pairs(sum, x, codes);
        });
    CPU_OPS_UNROLL
    for (int i = 0; i < kMr * kVectors; ++i) {
      V::add_int16_pairs(this->sums[i / kVectors][i % kVectors], chunk.sums[i / kVectors][i % kVectors]);
    }
  }
};

template <class V, int kBits, int kMr, int kPanels>
consteval auto choose_int8_accumulators() {
  if constexpr (requires { typename V::template Int8Accumulators<8, 1, 1>; }) {
    return std::type_identity<typename V::template Int8Accumulators<kBits, kMr, kPanels>>();
  } else if constexpr (V::kHasByteDot) {
    return std::type_identity<ByteDotAccumulators<V, kBits, kMr, kPanels>>();
  } else {
    return std::type_identity<std::conditional_t<kBits == 8, Int16DotAccumulators<V, kMr, kPanels>,
                                                 Int4ChunkAccumulators<V, kMr, kPanels>>>();
  }
}

// The accumulators of V's int8 microkernel of kMr rows and kPanels panels, for codes of kBits bits.
template <class V, int kBits, int kMr, int kPanels>
using Int8AccumulatorsOf = typename decltype(choose_int8_accumulators<V, kBits, kMr, kPanels>())::type;

}  // namespace
}  // namespace cpu_ops::quantized
