// Decoding records into float32 scales and offsets. The bit fields of GGUF's types are GGUF's.
#pragma once

#include "kernels/formats/quantized/codes.h"

namespace cpu_ops::quantized {
namespace {

// Rows of factors are aligned. Told so, GCC makes one instruction of two stores on ARM.
template <class Floats>
CPU_OPS_INLINE void store_aligned(float* row, int v, Floats x) {
  reinterpret_cast<Floats*>(row)[v] = x;
}

// The fields of one record, for kVectors vectors of columns.
//
// An ISA that can shift bytes takes a bit field out for all 16 columns at once, and widens it afterwards. The others
// widen each byte as they load it.
template <class V, Scales kScales>
class Record {
 public:
  using Floats = typename V::Floats;
  static constexpr int kVectors = V::kShiftsBytes ? kPanel / V::kLanes : 1;

  // The weights are scale * code + offset if the type has offsets, and scale * value otherwise.
  struct Factors {
    Floats scale;
    Floats offset = {};
  };

  CPU_OPS_INLINE Record(const std::byte* data, int column) : data_(data), column_(column) {}

  // Calls put(group, factors_of) for each group, where factors_of(v) returns the Factors of vector `v`.
  template <class Put>
  CPU_OPS_INLINE void decode(Put put) const {
    if constexpr (kScales == Scales::kHalfAndMin) {
      put(0, [&](int v) CPU_OPS_INLINE_LAMBDA { return Factors{half(0, v), half(1, v)}; });
    } else if constexpr (kScales == Scales::kE8M0) {
      // Half of 2^(e - 127), which is denormal for the two smallest e.
      put(0, [&](int v) CPU_OPS_INLINE_LAMBDA {
        const Ints e = widen(byte(0), v) & 0xff;
        return Factors{bit_cast<Floats>(e < 2 ? (e + 1) << 21 : (e - 1) << 23)};
      });
    } else if constexpr (kScales == Scales::kE4M3) {
      // GGUF ignores the sign, and reads NaN as zero.
      CPU_OPS_UNROLL
      for (int g = 0; g < 4; ++g) {
        put(g, [&](int v) CPU_OPS_INLINE_LAMBDA {
          const Ints loaded = bit_cast<Ints>(V::load_finite(field<Float8E4M3>(g, v)));
          const Ints magnitude = widen(byte(g), v) == 0x7f ? Ints{} : loaded & 0x7fffffff;
          return Factors{bit_cast<Floats>(magnitude) * (0.5F / kLoadFactor<Float8E4M3>)};
        });
      }
    } else {
      decode_two_levels(put);
    }
  }

  // The same for each chunk of Scales::kMultipliers. Its multiplier goes into each 16 bits of a word of B, and its
  // addend into each byte.
  template <class Put>
  CPU_OPS_INLINE void decode_chunks(Put put) const {
    CPU_OPS_UNROLL
    for (int g = 0; g < kBlock / kChunk; ++g) {
      const Field multiplier = scale_multiple(g);
      const Field addend = byte(4 + g) ^ (V::kDotsSignedBytes ? 0x80 : 0);
      put(g, [&](int v) CPU_OPS_INLINE_LAMBDA {
        if constexpr (V::kShiftsBytes) {
          return Factors{bit_cast<Floats>(spread(multiplier, v) & 0x00ff00ff), bit_cast<Floats>(spread(addend, v))};
        } else {
          return Factors{bit_cast<Floats>(multiplier | multiplier << 16), bit_cast<Floats>(spread(addend, v))};
        }
      });
    }
  }

  // The same for each chunk of Scales::kIq1, where the callback returns its kHighBits.
  template <class Put>
  CPU_OPS_INLINE void decode_high_bits(Put put) const {
    CPU_OPS_UNROLL
    for (int g = 0; g < kBlock / kChunk; ++g) {
      const Field high = bits(8 + g / 2, g % 2 * 4, 4);
      put(g, [&](int v) CPU_OPS_INLINE_LAMBDA { return bit_cast<Floats>(spread(high, v)); });
    }
  }

 private:
  using Ints = typename V::Ints;
  using Bits = typename V::Bits;
  static constexpr RecordTraits kTraits = traits_of(kScales);

  // An int8 for each column.
  using Field = std::conditional_t<V::kShiftsBytes, Lanes<std::uint8_t, kPanel>, Ints>;

  template <class T>
  [[nodiscard]] CPU_OPS_INLINE const T* field(int i, int v) const {
    return as<T>(data_) + i * kPanel + column_ + v * V::kLanes;
  }

  [[nodiscard]] CPU_OPS_INLINE Floats half(int i, int v) const { return V::load(field<Float16>(i, v)); }

  [[nodiscard]] CPU_OPS_INLINE Field byte(int i) const {
    const std::byte* const from = field<std::byte>(2 * kTraits.halves + i, 0);
    if constexpr (V::kShiftsBytes) {
      return read<Field>(from);
    } else {
      return V::load_signed_bytes(from);
    }
  }

  // `count` bits of byte `i`, from bit `first` up.
  [[nodiscard]] CPU_OPS_INLINE Field bits(int i, int first, int count) const {
    return byte(i) >> first & static_cast<std::uint8_t>((1 << count) - 1);
  }

  // Copies each column's byte into all four bytes of its lane.
  CPU_OPS_INLINE static Bits spread(Field x, int v) {
    if constexpr (V::kShiftsBytes) {
      return V::look_up(bit_cast<Bits>(x), (Bits{0, 1, 2, 3} + 4 * v) * 0x01010101);
    } else {
      return bit_cast<Bits>(x & 0xff) * 0x01010101;
    }
  }

  CPU_OPS_INLINE static Ints widen(Field x, int v) {
    if constexpr (V::kShiftsBytes) {
      return bit_cast<Ints>(spread(x, v)) >> 24;
    } else {
      return x;
    }
  }

  // A 16-bit float for the block, times a small integer for each group.
  template <class Put>
  CPU_OPS_INLINE void decode_two_levels(Put put) const {
    constexpr bool kIsOwn = kScales >= Scales::kMultipliersAsScales;
    Factors block[kVectors];
    CPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      block[v].scale = kIsOwn ? V::load(field<BFloat16>(0, v)) : half(0, v);
      if constexpr (kScales == Scales::kIq3S) {
        block[v].offset = block[v].scale * -15.0F;  // Its codes stand for the odd numbers from -15 to 15.
      } else if constexpr (kTraits.has_offsets) {
        block[v].offset = kIsOwn ? block[v].scale : -half(1, v);
      }
      if constexpr (kTraits.unit != 1) block[v].scale *= kTraits.unit;
    }
    if constexpr (kScales == Scales::kMultipliers) return put(0, [&](int v) CPU_OPS_INLINE_LAMBDA { return block[v]; });
    CPU_OPS_UNROLL
    for (int g = 0; g < kBlock / kTraits.group; ++g) {
      const Field scale = scale_multiple(g);
      const Field offset = offset_multiple(g);
      put(g, [&](int v) CPU_OPS_INLINE_LAMBDA {
        return Factors{block[v].scale * __builtin_convertvector(widen(scale, v), Floats),
                       block[v].offset * __builtin_convertvector(widen(offset, v), Floats)};
      });
    }
  }

  [[nodiscard]] CPU_OPS_INLINE Field scale_multiple(int g) const {
    if (kScales == Scales::kQ2K) return bits(g, 0, 4);
    if (kScales == Scales::kQ3K) return (bits(g % 8, g / 8 * 4, 4) | bits(8 + g % 4, g / 4 * 2, 2) << 4) - 32;
    if (kScales == Scales::kQ4K) return g < 4 ? bits(g, 0, 6) : bits(g + 4, 0, 4) | bits(g - 4, 6, 2) << 4;
    if (kScales == Scales::kQ6K) return byte(g);
    if (kScales == Scales::kIq4Xs) return (bits(2 + g / 2, g % 2 * 4, 4) | bits(g / 4, g % 4 * 2, 2) << 4) - 32;
    if (kScales >= Scales::kMultipliersAsScales) return bits(g / 2, g % 2 * 4, 4) + 1;
    const int nibble = kScales == Scales::kIq2Xxs ? g / 2 : g;
    return bits(nibble / 2, nibble % 2 * 4, 4) << 1 | 1;
  }

  [[nodiscard]] CPU_OPS_INLINE Field offset_multiple(int g) const {
    if (kScales == Scales::kQ2K) return bits(g, 4, 4);
    if (kScales == Scales::kQ4K) return g < 4 ? bits(g + 4, 0, 6) : bits(g + 4, 4, 4) | bits(g, 6, 2) << 4;
    if (kScales == Scales::kMultipliersAsScales) return bits(4 + g, 0, 8) - 128;
    return kScales == Scales::kIq3S ? scale_multiple(g) : Field{};
  }

  const std::byte* data_;
  int column_;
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
    for (int v = 0; v < 4; ++v) store_aligned(to, v, v < 2 ? first.val[v] : second.val[v - 2]);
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
  using Fields = Record<V, kScales>;
  constexpr RecordTraits kTraits = traits_of(kScales);
  const Index columns = task.columns;
  const Index row_stride = kFactorKinds * columns;
  const Floats bias = V::broadcast(static_cast<float>(task.layout->bias));
  const auto store = [&](float* row, auto factors_of, bool with_offsets) CPU_OPS_INLINE_LAMBDA {
    typename Fields::Factors all[Fields::kVectors];
    CPU_OPS_UNROLL
    for (int v = 0; v < Fields::kVectors; ++v) all[v] = factors_of(v);
    CPU_OPS_UNROLL
    for (int v = 0; v < Fields::kVectors; ++v) store_aligned(row + kScale * columns, v, all[v].scale);
    CPU_OPS_UNROLL
    for (int v = 0; v < Fields::kVectors; ++v) {
      if (with_offsets) store_aligned(row + kOffset * columns, v, all[v].offset);
    }
  };
  const std::byte* data = panel + task.record_at;
  [[maybe_unused]] float* chunk_rows = factors + kFirstChunkRow<V> * row_stride;
  for (Index k = task.k_size; k > 0; k -= kTraits.k, data += (2 * kTraits.halves + kTraits.bytes) * kPanel) {
    CPU_OPS_ROLLED
    for (int column = 0; column < kPanel; column += Fields::kVectors * V::kLanes) {
      const Fields record(data, column);
      record.decode([&](int g, auto stored) CPU_OPS_INLINE_LAMBDA {
        const auto factors_of = [&](int v) CPU_OPS_INLINE_LAMBDA {
          auto [scale, offset] = stored(v);
          if constexpr (kScales == Scales::kE4M3) scale *= V::load(as<float>(panel) + column + v * V::kLanes);
          return typename Fields::Factors{scale, V::fma(scale, bias, offset)};
        };
        store(factors + g * row_stride + column, factors_of, kTraits.has_offsets);
      });
      if constexpr (kScales == Scales::kMultipliers) {
        record.decode_chunks([&](int g, auto stored)
                                 CPU_OPS_INLINE_LAMBDA { store(chunk_rows + g * row_stride + column, stored, true); });
      }
      if constexpr (kScales == Scales::kIq1) {
        record.decode_high_bits([&](int g, auto bits_of) CPU_OPS_INLINE_LAMBDA {
          float* const row = factors + 2 * g * row_stride + kHighBits * columns + column;
          CPU_OPS_UNROLL
          for (int v = 0; v < Fields::kVectors; ++v) store_aligned(row, v, bits_of(v));
        });
      }
    }
    factors += kTraits.k / kTraits.group * row_stride;
    if constexpr (kScales == Scales::kMultipliers) chunk_rows += kBlock / kChunk * row_stride;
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
