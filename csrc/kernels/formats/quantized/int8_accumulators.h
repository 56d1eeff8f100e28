// A tile's int32 sums. They lie in the registers and the memory of float sums, bit for bit.
//
// An ISA gives its shapes as kIntegerPanels[rows - 1]. Its tiles are one of these three, unless it has a template
// IntegerSums<bits, rows, panels> of its own. add() takes kRound depths, and steps the prefetcher
// once for every kStepBytes of codes.
#pragma once

#include "contract/formats/quantized.h"
#include "kernels/gemm/accumulators.h"

namespace cpu_ops::quantized {
namespace {

// Four depths of some columns, a byte each. `codes` is a panel at a multiple of 8 depths.
template <class Bits, int kBits>
CPU_OPS_INLINE Bits load_quad(const std::byte* codes, int column, int half) {
  if constexpr (kBits == 8) return read<Bits>(codes + (half * kPanel + column) * 4);
  return read<Bits>(codes + column * 4) >> 4 * half & 0x0f0f0f0f;
}

// A round of all three. 8 depths are kSteps steps, each of which multiplies a 32-bit word of each row by a vector of
// each kLanes columns. It calls add(sum, word, vector, whether this is the round's first step).
template <class V, int kBits, int kRound, int kSteps, int kRows, int kVectors, class Operand, class Add>
CPU_OPS_INLINE void add_round(typename V::Floats (&sums)[kRows][kVectors], Rows<const std::byte> left,
                              Rows<const std::byte> right, Prefetcher& ahead, Operand operand, Add add) {
  constexpr int kPerPanel = kPanel / V::kLanes;
  CPU_OPS_UNROLL
  for (int k = 0; k < kRound; k += 8, left.data += 4 * kSteps, right.data += kBits * kPanel) {
    CPU_OPS_UNROLL
    for (int p = 0; p < kVectors / kPerPanel; ++p) {
      if (kBits == 8 || (p + k / 8) % 2 == 0) ahead.step();
    }
    CPU_OPS_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      asm volatile("" ::: "memory");  // Or GCC would keep codes in registers for a later step, and spill sums.
      add_outer_product(
          sums, [&](int r) CPU_OPS_INLINE_LAMBDA { return V::load_word(left.data + r * left.stride + 4 * step); },
          [&](int v) CPU_OPS_INLINE_LAMBDA {
            return operand(right.data + v / kPerPanel * right.stride, v % kPerPanel * V::kLanes, step);
          },
          [&](auto sum, auto x, auto codes) CPU_OPS_INLINE_LAMBDA { return add(sum, x, codes, k + step == 0); });
    }
  }
}

// For a four-way dot instruction.
template <class V, int kBits, int kRows, int kPanels>
struct QuadSums : VectorSums<V, kRows, kPanels> {
  using Left = std::int8_t;
  static constexpr int kRound = 8;

  CPU_OPS_INLINE void add(Rows<const std::byte> left, Rows<const std::byte> right, Prefetcher& ahead) {
    add_round<V, kBits, kRound, 2>(
        this->sums, left, right, ahead,
        [](const std::byte* codes, int column, int step)
            CPU_OPS_INLINE_LAMBDA { return load_quad<typename V::Bits, kBits>(codes, column, step); },
        [](auto sum, auto x, auto codes, bool)
            CPU_OPS_INLINE_LAMBDA { return V::template dot_bytes<kBits>(sum, x, codes); });
  }
};

// x86's multiply of bytes saturates, so 8-bit codes are widened: first the even bytes of a quad, and then the odd ones.
template <class V, int kRows, int kPanels>
struct PairSums : VectorSums<V, kRows, kPanels> {
  using Left = std::int16_t;  // Each four in the order 0, 2, 1, 3.
  static constexpr int kRound = 8;

  CPU_OPS_INLINE void add(Rows<const std::byte> left, Rows<const std::byte> right, Prefetcher& ahead) {
    using Words = Lanes<std::uint16_t, 2 * V::kLanes>;
    add_round<V, 8, kRound, 4>(
        this->sums, left, right, ahead,
        [](const std::byte* codes, int column, int step) CPU_OPS_INLINE_LAMBDA {
          const auto quad = bit_cast<Words>(load_quad<typename V::Bits, 8>(codes, column, step / 2));
          return bit_cast<typename V::Bits>(step % 2 == 0 ? quad & 0xff : quad >> 8);
        },
        [](auto sum, auto x, auto codes, bool) CPU_OPS_INLINE_LAMBDA { return V::dot_pairs(sum, x, codes); });
  }
};

// With 4-bit codes it does not, and a whole chunk is summed in int16. Those sums fill the registers, so these stay in
// memory.
template <class V, int kRows, int kPanels>
struct ShortSums : VectorSums<V, kRows, kPanels> {
  using Left = std::int8_t;
  using Bits = typename V::Bits;
  static constexpr int kRound = kChunk;

  // A lane of int16 gets half of a chunk's products.
  static_assert(kChunk / 2 * 15 * 128 <= INT16_MAX);

  CPU_OPS_INLINE void add(Rows<const std::byte> left, Rows<const std::byte> right, Prefetcher& ahead) {
    constexpr int kVectors = ShortSums::kVectors;
    VectorSums<V, kRows, kPanels> chunk;
    chunk.load(nullptr, 0, false);
    add_round<V, 4, kRound, 2>(
        chunk.sums, left, right, ahead,
        [](const std::byte* codes, int column, int step)
            CPU_OPS_INLINE_LAMBDA { return load_quad<Bits, 4>(codes, column, step); },
        [](auto sum, auto x, auto codes, bool first)
            CPU_OPS_INLINE_LAMBDA { return first ? V::start_shorts(x, codes) : V::dot_shorts(sum, x, codes); });
    CPU_OPS_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      V::add_shorts(this->sums[i / kVectors][i % kVectors], chunk.sums[i / kVectors][i % kVectors]);
  }
};

template <class V, int kBits, int kRows, int kPanels>
consteval auto choose_integer_sums() {
  if constexpr (requires { typename V::template IntegerSums<8, 1, 1>; }) {
    return std::type_identity<typename V::template IntegerSums<kBits, kRows, kPanels>>();
  } else if constexpr (V::kDotsBytes) {
    return std::type_identity<QuadSums<V, kBits, kRows, kPanels>>();
  } else {
    return std::type_identity<
        std::conditional_t<kBits == 8, PairSums<V, kRows, kPanels>, ShortSums<V, kRows, kPanels>>>();
  }
}

template <class V, int kBits, int kRows, int kPanels>
using IntegerSumsOf = typename decltype(choose_integer_sums<V, kBits, kRows, kPanels>())::type;

}  // namespace
}  // namespace cpu_ops::quantized
