// Packing A for the grouped GEMM, and quantising it if the GEMM takes int8.
//
// Each row block is stored as [chunk][row], so a microkernel reads one sequential stream through one pointer.
#pragma once

#include "kernels/formats/grouped/dots.h"
#include "kernels/gemm/row_blocks.h"

namespace cpu_ops::grouped {
namespace {

// One chunk of one row. The two arrays have an entry for each of the weight's groups in the chunk.
template <class Element>
struct AChunk {
  Element values[kChunk];   // With a K step of 2, each four are in the order 0, 2, 1, 3.
  float scale;              // Multiplies a group's sum.
  float sums[2];            // Of the activations, as floats. They multiply the weight's offsets.
  std::uint32_t starts[2];  // What an integer accumulator starts from.
};

template <class Dot>
using ARowBlocks = RowBlocks<kMostRows<Dot>>;

// Folds the halves of `x` onto each other with combine(low, high), until one subvector is left.
template <class Ints, class Combine>
CPU_OPS_INLINE Lanes<std::int32_t, 4> reduce_to_subvector(Ints x, Combine combine) {
  if constexpr (sizeof x == kSubvectorBytes) {
    return x;
  } else {
    return [&]<int... kAt>(std::integer_sequence<int, kAt...> /*half*/) CPU_OPS_INLINE_LAMBDA {
      return reduce_to_subvector(
          combine(__builtin_shufflevector(x, x, kAt...), __builtin_shufflevector(x, x, (sizeof...(kAt) + kAt)...)),
          combine);
    }(std::make_integer_sequence<int, sizeof x / 8>());
  }
}

template <class Dot>
class ChunkPacker {
 public:
  using V = typename Dot::V;
  using Floats = typename V::Floats;
  static constexpr int kVectors = kChunk / V::kLanes;

  CPU_OPS_INLINE static void pack(const Floats (&x)[kVectors], const CodeTraits& weight,
                                  AChunk<typename Dot::Element>& to) {
    if constexpr (kIsInteger<Dot>) {
      quantize(x, weight, to);
    } else {
      Floats halves[2] = {};
      CPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        V::store(to.values + v * V::kLanes, in_order_of_words(x[v]));
        halves[2 * v / kVectors] += V::load(to.values + v * V::kLanes);  // Storing may have rounded them.
      }
      to.scale = Dot::kAScale;
      to.sums[0] = V::reduce_sum(weight.group == kChunk ? halves[0] + halves[1] : halves[0]);
      if (weight.group < kChunk) to.sums[1] = V::reduce_sum(halves[1]);
    }
  }

 private:
  using Ints = typename V::Ints;
  using Bits = typename V::Bits;

  template <class Value>
  CPU_OPS_INLINE static Value in_order_of_words(Value x) {
    return Dot::kStepK == 2 ? swap_middle_lanes(x) : x;
  }

  // Rounds to -127 ... 127. A chunk that is not finite gets the scale NaN, which makes its row's outputs NaN.
  CPU_OPS_INLINE static void quantize(const Floats (&x)[kVectors], const CodeTraits& weight,
                                      AChunk<typename Dot::Element>& to) {
    // Magnitudes are compared as integers, among which infinity and NaN are the largest.
    const auto larger = [](auto a, auto b) CPU_OPS_INLINE_LAMBDA { return a > b ? a : b; };
    Ints magnitudes = {};
    CPU_OPS_UNROLL
    for (const Floats part : x) magnitudes = larger(magnitudes, bit_cast<Ints>(part) & 0x7fffffff);
    auto four = reduce_to_subvector(magnitudes, larger);
    four = larger(four, shuffle<2, 3, 0, 1>(four, four));
    const auto largest = bit_cast<float>(larger(four, shuffle<1, 0, 3, 2>(four, four))[0]);
    const float scale = largest / 127 + largest * 0;
    const Floats inverse = V::broadcast(largest > 0x1p-120F ? 127 / largest : 0);

    Ints halves[2] = {};
    CPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto codes = bit_cast<Bits>(x[v] * inverse + kIntegerRounder) - bit_cast<std::uint32_t>(kIntegerRounder);
      if constexpr (Dot::kStepK == 2) {
        V::store_as_uint16(to.values + v * V::kLanes, in_order_of_words(codes) & 0xffff);
      } else {
        V::store_low_bytes(to.values + v * V::kLanes, codes);
      }
      halves[2 * v / kVectors] += bit_cast<Ints>(codes << 24) >> 24;  // The shifts bound what a NaN has left.
    }
    to.scale = scale;

    const auto put_sums = [&](int group, Ints codes) CPU_OPS_INLINE_LAMBDA {
      const auto by_byte = reduce_to_subvector(codes, [](auto a, auto b) CPU_OPS_INLINE_LAMBDA { return a + b; });
      const int low = by_byte[0] + by_byte[1];
      const int high = by_byte[2] + by_byte[3];
      const std::uint32_t factor = Dot::kSignedQuads ? 0 : -weight.bias;
      to.sums[group] = static_cast<float>(low + high) * scale;
      to.starts[group] = Dot::kSumsInInt16 ? (factor * low & 0xffff) | factor * high << 16 : factor * (low + high);
    };
    put_sums(0, weight.group == kChunk ? halves[0] + halves[1] : halves[0]);
    if (weight.group < kChunk) put_sums(1, halves[1]);
  }
};

template <class Dot, class T>
void pack_a(const PackA& arguments) {
  using V = typename Dot::V;
  using Packer = ChunkPacker<Dot>;
  // Without these copies, the compiler would have to assume that each store might change them.
  const PackA task = arguments;
  const CodeTraits weight = traits_of(task.codes);
  const T* const by_k = as<T>(task.scaling.by_k);
  const ARowBlocks<Dot> blocks(task.m);

  for (Index r = 0; r < task.m; ++r) {
    const Index block = blocks.block_of(r);
    const Index first_row = blocks.first_row(block);
    const Index mr = blocks.rows(block);
    const T* const from = as<T>(task.x.data) + r * task.x.stride;
    const float by_row = by_k ? task.scaling.by_row[r] : 1;
    auto* to = as<AChunk<typename Dot::Element>>(task.a) + first_row * task.a_chunks + (r - first_row);
    for (Index chunk = 0; chunk < task.k; chunk += kChunk, to += mr) {
      // Past the end of the row this loads zeros.
      const auto load = [&](const T* row, Index k) CPU_OPS_INLINE_LAMBDA {
        if (chunk + kChunk <= task.k) [[likely]]
          return V::load(row + k);
        return k < task.k ? load_some<V>(row + k, task.k - k) : typename V::Floats{};
      };
      typename V::Floats x[Packer::kVectors];
      CPU_OPS_UNROLL
      for (int v = 0; v < Packer::kVectors; ++v) {
        x[v] = load(from, chunk + v * V::kLanes);
        if (by_k) x[v] = x[v] * by_row * load(by_k, chunk + v * V::kLanes);
      }
      Packer::pack(x, weight, *to);
    }
  }
}

}  // namespace
}  // namespace cpu_ops::grouped
