// Dequantising a block, for embedding look-ups and for `unpack`.
#pragma once

#include "kernels/formats/grouped/codes.h"

namespace cpu_ops::grouped {
namespace {

// Writes the values of a chunk's codes to values[kChunk][kPanel], with `added` added to each.
template <class V>
void load_values(const std::byte* chunk, Codes codes, int added, float (*values)[kPanel]) {
  with_codes(codes, [&](auto constant) CPU_OPS_INLINE_LAMBDA {
    CPU_OPS_ROLLED
    for (int column = 0; column < kPanel; column += V::kLanes) {
      CPU_OPS_ROLLED
      for (int k = 0; k < kChunk; k += kQuadK) {
        const auto quad = load_quad<V, constant(), true>(chunk + column * kQuadK, k / kQuadK);
        CPU_OPS_UNROLL
        for (int i = 0; i < kQuadK; ++i) {
          const typename V::Ints value = (V::byte_to_top(quad, i) >> 24) + added;
          V::store(values[k + i] + column, __builtin_convertvector(value, typename V::Floats));
        }
      }
    }
  });
}

// With offsets, scale * code + offset is rounded only once, since the product is exact. The GEMM's centred offsets have
// been rounded already, so this asks for the stored ones, through a layout with no bias.
template <class V, class T>
void dequantize(const Layout& layout, ReadBlock read_block, bool has_offsets, const std::byte* panel, Index k,
                Codes codes, std::byte* out) {
  Layout uncentered = layout;
  uncentered.bias = 0;
  Factors factors;
  const std::byte* chunk = read_block(&uncentered, panel, k, factors);
  const Index group_size = traits_of(codes).group;
  for (Index first = 0; first < min(kBlock, layout.k - k); first += kChunk, chunk += chunk_bytes(codes)) {
    float values[kChunk][kPanel];
    load_values<V>(chunk, codes, has_offsets ? layout.bias : 0, values);
    for (Index i = 0; i < kChunk; ++i) {
      const Index group = group_size == kChunk ? first / kChunk : (first + i) / (kChunk / 2);
      for (int column = 0; column < kPanel; column += V::kLanes) {
        auto weights = V::load(values[i] + column) * V::load(factors.scales[group] + column);
        if (has_offsets) weights += V::load(factors.offsets[group] + column);
        V::store(as<T>(out) + (first + i) * kPanel + column, weights);
      }
    }
  }
}

}  // namespace
}  // namespace cpu_ops::grouped
