// Decoding records into float32 scales and offsets. The bit fields of GGUF's types are GGUF's.
#pragma once

#include "contract/formats/quantized.h"
#include "kernels/simd/vector.h"

namespace cpu_ops::quantized {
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
    if constexpr (kScales == Scales::kHalfAndMin) {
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
    } else if constexpr (kScales == Scales::kMultipliersAsScales) {
      const Floats d = V::load(as<BFloat16>(data) + column);
      CPU_OPS_UNROLL
      for (int g = 0; g < 8; ++g) put(g, d * floats(multiplier(g)), d * floats(addend(g) - 128));
    } else if constexpr (kScales == Scales::kMultipliers) {
      put(0, V::load(as<BFloat16>(data) + column), Floats{});
      CPU_OPS_UNROLL
      for (int g = 0; g < 8; ++g) {
        // These go into each 16 bits of a word of B, and into each byte.
        const auto addends = bit_cast<typename V::Bits>(addend(g) ^ (V::kDotsSignedBytes ? 0x80 : 0)) * 0x01010101;
        put(1 + g, bit_cast<Floats>(multiplier(g) | multiplier(g) << 16), bit_cast<Floats>(addends));
      }
    } else {
      // The others have two levels: a float16 for the block, times a small integer for each group.
      const Floats d = half(0);
      const Floats negated_dmin = traits_of(kScales).has_offsets ? -half(1) : Floats{};
      constexpr int kGroups = kBlock / traits_of(kScales).group;
      CPU_OPS_UNROLL
      for (int g = 0; g < kGroups; ++g) {
        put(g, d * floats(scale_multiple(g)), negated_dmin * floats(min_multiple(g)));
      }
    }
  }

 private:
  [[nodiscard]] CPU_OPS_INLINE Ints multiplier(int g) const { return bits(g / 2, g % 2 * 4, 4) + 1; }
  [[nodiscard]] CPU_OPS_INLINE Ints addend(int g) const { return bits(4 + g, 0, 8); }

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

// Converts the scales of all a panel's columns, and stores them.
template <class V, class Scale>
CPU_OPS_INLINE void widen_scales(const Scale* from, float* to) {
  if constexpr (requires { V::load_two(from); }) {
    const auto first = V::load_two(from);
    const auto second = V::load_two(from + 2 * V::kLanes);
    V::pair_up(first.val[0], first.val[1]);
    V::pair_up(second.val[0], second.val[1]);
    CPU_OPS_UNROLL
    for (int v = 0; v < 4; ++v) V::store(to + v * V::kLanes, v < 2 ? first.val[v] : second.val[v - 2]);
  } else {
    CPU_OPS_UNROLL
    for (int n = 0; n < kPanel; n += V::kLanes) V::store(to + n, V::load(from + n));
  }
}

// The same for `spans` records that hold nothing else.
template <class V, class Scale>
CPU_OPS_INLINE void widen_records(const std::byte* records, Index spans, float* factors, Index columns) {
  const Scale* from = as<Scale>(records);
  _Pragma("GCC unroll 4") for (Index left = spans; left != 0; --left, from += kPanel) {
    widen_scales<V>(from, factors + kScale * columns);
    factors += kFactorKinds * columns;
  }
}

// A ReadFactors for a type whose spans are its groups. The GEMM multiplies by code - bias even where the type has
// offsets, since values that centre on zero give smaller sums. So this adds bias * scale to those offsets.
template <class V, Scales kScales>
  requires(kScales != Scales::kAffine && kScales != Scales::kHalf)
void read_factors(const Decode& task, const std::byte* panel, float* factors) {
  using Floats = typename V::Floats;
  constexpr RecordTraits kTraits = traits_of(kScales);
  const Index columns = task.columns;
  const Floats bias = V::broadcast(static_cast<float>(task.layout->bias));
  const std::byte* record = panel + task.record_at;
  for (Index k = task.k_size; k > 0; k -= kTraits.k, record += (2 * kTraits.halves + kTraits.bytes) * kPanel) {
    CPU_OPS_ROLLED
    for (int column = 0; column < kPanel; column += V::kLanes) {
      Record<V, kScales>{record, column}.decode([&](int g, Floats scale, Floats offset) CPU_OPS_INLINE_LAMBDA {
        float* const row = factors + g * kFactorKinds * columns + column;
        if constexpr (kScales == Scales::kE4M3) scale *= V::load(as<float>(panel) + column);
        V::store(row + kScale * columns, scale);
        if constexpr (kTraits.has_offsets) V::store(row + kOffset * columns, V::fma(scale, bias, offset));
        if (kScales == Scales::kMultipliers && g > 0) V::store(row + kOffset * columns, offset);
      });
    }
    factors += kTraits.k / kTraits.group * kFactorKinds * columns;
  }
}

template <class V, Scales kScales>
  requires(kScales == Scales::kHalf)
void read_factors(const Decode& task, const std::byte* panel, float* factors) {
  widen_records<V, Float16>(panel + task.record_at, task.k_size / kChunk, factors, task.columns);
}

// The one for Scales::kAffine, where a group may be several spans. The offset is -zero point * scale.
template <class V, class Scale>
CPU_OPS_INLINE void read_affine_factors(const Decode& task, const std::byte* record, float* factors) {
  const Layout& layout = *task.layout;
  const Index columns = task.columns;
  const Index span = task.span;
  if (span == layout.record_k && !layout.has_offsets) {
    return widen_records<V, Scale>(record, ceil_div(task.k_size, span), factors, columns);
  }
  for (Index k = task.k_size, in_record = task.k % layout.record_k; k > 0; k -= span, in_record += span) {
    if (in_record == layout.record_k) {
      record += layout.record_bytes;
      in_record = 0;
    }
    widen_scales<V>(as<Scale>(record), factors + kScale * columns);
    for (int n = 0; layout.has_offsets && n < kPanel; n += V::kLanes) {
      const auto negated = -V::load_signed_bytes(record + kPanel * sizeof(Scale) + n);
      V::store(factors + kOffset * columns + n,
               __builtin_convertvector(negated, typename V::Floats) * V::load(factors + kScale * columns + n));
    }
    factors += kFactorKinds * columns;
  }
}

template <class V, Scales kScales>
  requires(kScales == Scales::kAffine)
void read_factors(const Decode& task, const std::byte* panel, float* factors) {
  const std::byte* const record = panel + task.record_at;
  switch (task.layout->scale_dtype) {
    case Dtype::kFloat32: read_affine_factors<V, float>(task, record, factors); break;
    case Dtype::kBFloat16: read_affine_factors<V, BFloat16>(task, record, factors); break;
    case Dtype::kFloat16: read_affine_factors<V, Float16>(task, record, factors); break;
  }
}

}  // namespace
}  // namespace cpu_ops::quantized
