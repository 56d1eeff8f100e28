// Dequantising codes to floats, in registers or into a panel.
//
// Only the zero point is applied here. The scale is applied later, once for each group, to the group's sums. A code
// minus its zero point has at most 8 significant bits, so it is exact in float32 and even in bfloat16.
#pragma once

#include "kernels/formats/quantized/codes.h"
#include "kernels/formats/quantized/groups.h"

namespace cpu_ops::quantized {
namespace {

// Dequantises one vector of columns of one group. start() reads the group's zero points, load() fetches four values of
// K, and at() returns one of those four as (code - zero point) * kFactor. The caller divides the scales by kFactor,
// which is exact, since it is a power of two.
template <class V, Code kCode>
struct Dequantizer {
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  using Bytes = Lanes<std::uint8_t, sizeof(Bits)>;

  // A code is moved to the top byte of its lane, and converted from there. That saves the shift that would extend its
  // sign, but leaves it 2^24 times too large.
  static constexpr float kFactor = 0x1p24F;
  using Quads = Bits;

  // For int4, this has the zero code in every byte, so that one subtraction serves four values of K. For int8 the
  // difference might not fit a byte, so this holds floats, which are subtracted after the conversion.
  Bits zero;

  CPU_OPS_INLINE void start(const GroupRecord<V>& record) {
    const auto zero_codes = record.zero_codes();
    zero = kCode == Code::kInt4 ? bit_cast<Bits>(zero_codes) * 0x01010101
                                : bit_cast<Bits>(__builtin_convertvector(zero_codes, Floats) * kFactor);
  }

  // The arguments are those of load_quads().
  [[nodiscard]] CPU_OPS_INLINE Quads load(const std::byte* codes, int column, int half) const {
    if constexpr (kCode == Code::kInt8) return load_quads<Bits, 8>(codes, column, half);
    return bit_cast<Bits>(bit_cast<Bytes>(load_quads<Bits, 4>(codes, column, half)) - bit_cast<Bytes>(zero));
  }

  [[nodiscard]] CPU_OPS_INLINE Floats at(Quads quads, int k) const {
    const Floats code = __builtin_convertvector(V::byte_to_top(quads, k), Floats);
    return kCode == Code::kInt4 ? code : code - bit_cast<Floats>(zero);
  }
};

// Float8 codes have no zero points, and are stored as [K][kPanel]. So load() only finds an address, and at() loads.
template <class V>
struct Dequantizer<V, Code::kFloat8> {
  static constexpr float kFactor = kLoadFactor<Float8E4M3>;
  using Quads = const Float8E4M3*;

  CPU_OPS_INLINE void start(const GroupRecord<V>& /*record*/) {}
  CPU_OPS_INLINE Quads load(const std::byte* codes, int column, int half) const {
    return as<Float8E4M3>(codes) + half * 4 * kPanel + column;
  }
  CPU_OPS_INLINE typename V::Floats at(Quads quads, int k) const { return V::load_finite(quads + k * kPanel); }
};

// Stores four values of K of one vector of columns in a panel of V::PackedA. `panel` points at the first of the four.
template <class V>
CPU_OPS_INLINE void store_four_k(typename V::PackedA* panel, int column, const typename V::Floats (&values)[4]) {
  if constexpr (V::kKMultiple == 1) {
    CPU_OPS_UNROLL
    for (int k = 0; k < 4; ++k) V::store(panel + k * kPanel + column, values[k]);
  } else {
    // The values are exact in bfloat16, so their low 16 bits are zero, and a shift and an OR make a pair of them.
    using Bits = typename V::Bits;
    Bits pairs[] = {bit_cast<Bits>(values[0]) >> 16 | bit_cast<Bits>(values[1]),
                    bit_cast<Bits>(values[2]) >> 16 | bit_cast<Bits>(values[3])};
    if constexpr (V::kKMultiple == 4) interleave<4>(pairs);
    write(panel + column * V::kKMultiple, pairs[0]);
    write(panel + column * V::kKMultiple + (V::kKMultiple == 4 ? 2 * V::kLanes : 2 * kPanel), pairs[1]);
  }
}

// Dequantises one part of a group of one panel into `to`, in the layout that the float microkernel reads.
template <class V, Code kCode>
CPU_OPS_INLINE void dequantize_panel(const QuantizedGemm& gemm, const GroupPart& part, Index panel,
                                     typename V::PackedA* to, Prefetcher& ahead) {
  constexpr int kVectors = kPanel / V::kLanes;
  const Layout& layout = *gemm.layout;
  const std::byte* codes = gemm.b + panel * layout.panel_bytes + layout.codes_at + part.k_begin * kBytesPerK<kCode>;
  Dequantizer<V, kCode> dequantizers[kVectors];
  CPU_OPS_UNROLL
  for (int v = 0; v < kVectors; ++v) dequantizers[v].start({layout, part, panel, v * V::kLanes});
  for (Index k = part.size(); k > 0; k -= 8, codes += 8 * kBytesPerK<kCode>, to += 8 * kPanel) {
    ahead.step();
    // This covers half i % 2 of the 8 values of K, for vector i / 2.
    CPU_OPS_UNROLL
    for (int i = 0; i < 2 * kVectors; ++i) {
      const auto& dequantizer = dequantizers[i / 2];
      const auto quads = dequantizer.load(codes, i / 2 * V::kLanes, i % 2);
      store_four_k<V>(
          to + i % 2 * 4 * kPanel, i / 2 * V::kLanes,
          {dequantizer.at(quads, 0), dequantizer.at(quads, 1), dequantizer.at(quads, 2), dequantizer.at(quads, 3)});
    }
  }
}

}  // namespace
}  // namespace cpu_ops::quantized
