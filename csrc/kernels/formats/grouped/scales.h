// Decoding the records of a block into float32 scales and offsets. The bit fields are GGUF's.
#pragma once

#include "contract/formats/grouped.h"
#include "kernels/simd/vector.h"

namespace cpu_ops::grouped {
namespace {

// The fields of one record, for one vector of columns.
template <class V, Scales kScales>
struct Record {
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;

  const std::byte* data;
  int column;

  [[nodiscard]] CPU_OPS_INLINE Floats half(int i) const { return V::load(as<Float16>(data) + i * kPanel + column); }

  [[nodiscard]] CPU_OPS_INLINE Ints signed_byte(int i) const {
    return V::load_signed_bytes(data + (2 * traits_of(kScales).halves + i) * kPanel + column);
  }

  // `count` bits of byte `i`, from bit `first` up.
  [[nodiscard]] CPU_OPS_INLINE Ints bits(int i, int first, int count) const {
    return signed_byte(i) >> first & ((1 << count) - 1);
  }

  // Calls put(group, scale, offset) for each group. The weights are scale * code + offset if the type has offsets, and
  // scale * value otherwise.
  template <class Put>
  CPU_OPS_INLINE void decode(Put put) const {
    const auto floats = [](Ints x) CPU_OPS_INLINE_LAMBDA { return __builtin_convertvector(x, Floats); };
    if constexpr (kScales == Scales::kHalf) {
      put(0, half(0), Floats{});
    } else if constexpr (kScales == Scales::kHalfAndMin) {
      put(0, half(0), half(1));
    } else if constexpr (kScales == Scales::kE8M0) {
      // Half of 2^(e - 127), which is denormal for the two smallest e.
      const Ints e = bits(0, 0, 8);
      put(0, bit_cast<Floats>(e < 2 ? (e + 1) << 21 : (e - 1) << 23), Floats{});
    } else if constexpr (kScales == Scales::kE4M3) {
      // GGUF ignores the sign, and reads NaN as zero.
      CPU_OPS_UNROLL
      for (int g = 0; g < 4; ++g) {
        const Ints loaded = bit_cast<Ints>(V::load_finite(as<Float8E4M3>(data) + g * kPanel + column));
        const Ints magnitude = signed_byte(g) == 0x7f ? Ints{} : loaded & 0x7fffffff;
        put(g, bit_cast<Floats>(magnitude) * (0.5F / kLoadFactor<Float8E4M3>), Floats{});
      }
    } else {
      // The others have two levels: a float16 for the block, times a small integer for each group.
      const Floats d = half(0);
      const Floats negated_dmin = traits_of(kScales).has_offsets ? -half(1) : Floats{};
      CPU_OPS_UNROLL
      for (int g = 0; g < (kScales == Scales::kQ4K || kScales == Scales::kIq4Xs ? 8 : 16); ++g) {
        put(g, d * floats(scale_multiple(g)), negated_dmin * floats(min_multiple(g)));
      }
    }
  }

 private:
  [[nodiscard]] CPU_OPS_INLINE Ints scale_multiple(int g) const {
    if (kScales == Scales::kQ2K) return bits(g, 0, 4);
    if (kScales == Scales::kQ3K) return (bits(g % 8, g / 8 * 4, 4) | bits(8 + g % 4, g / 4 * 2, 2) << 4) - 32;
    if (kScales == Scales::kQ4K) return g < 4 ? bits(g, 0, 6) : bits(g + 4, 0, 4) | bits(g - 4, 6, 2) << 4;
    if (kScales == Scales::kIq4Xs) return (bits(2 + g / 2, g % 2 * 4, 4) | bits(g / 4, g % 4 * 2, 2) << 4) - 32;
    return signed_byte(g);
  }

  [[nodiscard]] CPU_OPS_INLINE Ints min_multiple(int g) const {
    if (kScales == Scales::kQ2K) return bits(g, 4, 4);
    if (kScales == Scales::kQ4K) return g < 4 ? bits(g + 4, 0, 6) : bits(g + 4, 4, 4) | bits(g, 6, 2) << 4;
    return Ints{};
  }
};

// A ReadBlock. The GEMM multiplies by code - bias even where the type has offsets, since values that centre on zero
// give smaller sums. So this adds bias * scale to those offsets.
template <class V, Scales kScales>
const std::byte* read_block(const void* any_layout, const std::byte* panel, Index k, Factors& factors) {
  using Floats = typename V::Floats;
  const Layout layout = *static_cast<const Layout*>(any_layout);
  const std::byte* const block = panel + layout.blocks_at + k / kBlock * layout.block_bytes;
  const Index k_size = min(kBlock, layout.k - k);
  const Index records = ceil_div(k_size, traits_of(kScales).k);
  const Floats bias = V::broadcast(static_cast<float>(layout.bias));
  constexpr int kGroupsApart = kScales == Scales::kE4M3 ? 4 : 1;  // Where a block has several records.

  CPU_OPS_ROLLED
  for (int column = 0; column < kPanel; column += V::kLanes) {
    for (Index i = 0; i < records; ++i) {
      const Record<V, kScales> record = {block + i * record_bytes(kScales), column};
      record.decode([&](int g, Floats scale, Floats offset) CPU_OPS_INLINE_LAMBDA {
        const Index group = i * kGroupsApart + g;
        if constexpr (kScales == Scales::kE4M3) scale *= V::load(as<float>(panel) + column);
        V::store(factors.scales[group] + column, scale);
        if constexpr (traits_of(kScales).has_offsets) {
          V::store(factors.offsets[group] + column, V::fma(scale, bias, offset));
        }
      });
    }
  }
  return block + codes_at(kScales, k_size);
}

}  // namespace
}  // namespace cpu_ops::grouped
