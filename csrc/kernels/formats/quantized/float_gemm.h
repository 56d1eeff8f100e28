// Float inputs times quantised weights.
//
// A code minus its zero point has at most 8 significant bits, so it is exact in float32 and in bfloat16. Few rows
// decode in registers. More decode a piece once into L1, and run the float tile on it. The sums are the same chains
// either way.
#pragma once

#include "kernels/formats/quantized/groups.h"
#include "kernels/formats/quantized/int8_accumulators.h"

namespace cpu_ops::quantized {
namespace {

// Decodes kLanes columns, four depths at a time. Results are kGain times too large, which the scales make up for.
template <class V, Code kCode>
struct Decoder {
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  using Bytes = Lanes<std::uint8_t, sizeof(Bits)>;

  // A byte goes to the top of its lane, where its sign needs no extending.
  static constexpr float kGain = 0x1p24F;
  using Quad = Bits;

  Bits zero;

  CPU_OPS_INLINE void start(const Columns<V>& columns) {
    const auto zeros = columns.zeros();
    zero = kCode == Code::kInt4 ? bit_cast<Bits>(zeros) * 0x01010101
                                : bit_cast<Bits>(__builtin_convertvector(zeros, Floats) * kGain);
  }

  // `codes` is a panel at a multiple of 8 depths, and `half` picks the first four or the rest.
  [[nodiscard]] CPU_OPS_INLINE Quad quad(const std::byte* codes, int column, int half) const {
    if constexpr (kCode == Code::kInt8) return load_quad<Bits, 8>(codes, column, half);
    return bit_cast<Bits>(bit_cast<Bytes>(load_quad<Bits, 4>(codes, column, half)) - bit_cast<Bytes>(zero));
  }

  [[nodiscard]] CPU_OPS_INLINE Floats at(Quad quad, int depth) const {
    const Floats code = __builtin_convertvector(V::byte_to_top(quad, depth), Floats);
    return kCode == Code::kInt4 ? code : code - bit_cast<Floats>(zero);
  }
};

template <class V>
struct Decoder<V, Code::kFloat8> {
  static constexpr float kGain = kLoadGain<Float8E4M3>;
  using Quad = const Float8E4M3*;

  CPU_OPS_INLINE void start(const Columns<V>& /*columns*/) {}
  CPU_OPS_INLINE Quad quad(const std::byte* codes, int column, int half) const {
    return as<Float8E4M3>(codes) + half * 4 * kPanel + column;
  }
  CPU_OPS_INLINE typename V::Floats at(Quad quad, int depth) const { return V::load(quad + depth * kPanel); }
};

template <class V, Code kCode>
struct DecodingTiles {
  static constexpr int kRows = sizeof V::kDecodingPanels / sizeof V::kDecodingPanels[0];
  static constexpr int kRowStep = 1;
  static constexpr int panels(Index rows) { return V::kDecodingPanels[rows - 1]; }

  // Of the prefetcher, for 8 depths.
  template <int kPanels>
  static constexpr int kSteps = ceil_div(kPanels * 8, kStepDepth<kCode>);

  template <int kHeight, int kPanels>
  [[gnu::noinline]] static void run(const QuantizedGemm& product, Index row, Index panel, Prefetcher& prefetcher) {
    using Decode = Decoder<V, kCode>;
    using Sums = VectorSums<V, kHeight, kPanels>;
    constexpr int kVectors = Sums::kVectors;
    const Layout& layout = *product.layout;
    const Index left_stride = product.a.stride;
    const Index right_stride = layout.panel_bytes;
    const Index stride = product.c.stride;
    const Index corner = row * stride + panel * kPanel;
    const float* left = as<float>(product.a.data) + row * left_stride;
    const std::byte* right = product.b + panel * right_stride + layout.codes_at + product.k_begin * kDepthBytes<kCode>;
    Prefetcher ahead = prefetcher;

    for_each_piece(product, layout.k, [&](const Piece& piece) CPU_OPS_INLINE_LAMBDA {
      const auto columns = [&](int v) CPU_OPS_INLINE_LAMBDA {
        return Columns<V>(layout, piece, panel + v / Sums::kPerPanel, v % Sums::kPerPanel * V::kLanes);
      };
      Decode decoders[kVectors];
      CPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) decoders[v].start(columns(v));
      Sums tile;
      tile.load(product.partial + corner, stride, piece.goes_on);
      for (Index k = piece.begin; k < piece.end; k += 8, left += 8, right += 8 * kDepthBytes<kCode>) {
        CPU_OPS_UNROLL
        for (int step = 0; step < kSteps<kPanels>; ++step) ahead.step();
        CPU_OPS_UNROLL
        for (int half = 0; half < 2; ++half) {
          typename Decode::Quad quads[kVectors];
          CPU_OPS_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            quads[v] =
                decoders[v].quad(right + v / Sums::kPerPanel * right_stride, v % Sums::kPerPanel * V::kLanes, half);
          }
          CPU_OPS_UNROLL
          for (int depth = 0; depth < 4; ++depth) {
            CPU_OPS_UNROLL
            for (int v = 0; v < kVectors; ++v) {
              const auto weights = decoders[v].at(quads[v], depth);
              CPU_OPS_UNROLL
              for (int r = 0; r < kHeight; ++r) {
                const auto x = V::load_left(left + r * left_stride + 4 * half + depth);
                tile.sums[r][v] = V::accumulate(tile.sums[r][v], x, weights);
              }
            }
          }
        }
      }
      if (!piece.is_last) return tile.store(product.partial + corner, stride);
      CPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const auto scales = columns(v).scales() * (1 / Decode::kGain);
        CPU_OPS_UNROLL
        for (int r = 0; r < kHeight; ++r) {
          fold<V>(product.c.data + corner + r * stride + v * V::kLanes, tile.sums[r][v], scales);
        }
      }
    });
    prefetcher = ahead;
  }
};

// Stores kLanes columns at four depths, as they lie in a panel of V's left type.
template <class V>
CPU_OPS_INLINE void store_quad(typename V::Left* depths, int column, const typename V::Floats (&quad)[4]) {
  if constexpr (V::kPack == 1) {
    CPU_OPS_UNROLL
    for (int k = 0; k < 4; ++k) V::store(depths + k * kPanel + column, quad[k]);
  } else {
    using Bits = typename V::Bits;
    Bits pairs[] = {bit_cast<Bits>(quad[0]) >> 16 | bit_cast<Bits>(quad[1]),
                    bit_cast<Bits>(quad[2]) >> 16 | bit_cast<Bits>(quad[3])};
    if constexpr (V::kPack == 4) riffle<4>(pairs);
    write(depths + column * V::kPack, pairs[0]);
    write(depths + column * V::kPack + (V::kPack == 4 ? 2 * V::kLanes : 2 * kPanel), pairs[1]);
  }
}

template <class V, Code kCode>
CPU_OPS_INLINE void decode_panel(const QuantizedGemm& product, const Piece& piece, Index panel, typename V::Left* to,
                                 Prefetcher& ahead) {
  constexpr int kVectors = kPanel / V::kLanes;
  const Layout& layout = *product.layout;
  const std::byte* codes = product.b + panel * layout.panel_bytes + layout.codes_at + piece.begin * kDepthBytes<kCode>;
  Decoder<V, kCode> decoders[kVectors];
  CPU_OPS_UNROLL
  for (int v = 0; v < kVectors; ++v) decoders[v].start({layout, piece, panel, v * V::kLanes});
  for (Index k = piece.size(); k > 0; k -= 8, codes += 8 * kDepthBytes<kCode>, to += 8 * kPanel) {
    ahead.step();
    CPU_OPS_UNROLL
    for (int i = 0; i < 2 * kVectors; ++i) {
      const auto& decoder = decoders[i / 2];
      const auto quad = decoder.quad(codes, i / 2 * V::kLanes, i % 2);
      store_quad<V>(to + i % 2 * 4 * kPanel, i / 2 * V::kLanes,
                    {decoder.at(quad, 0), decoder.at(quad, 1), decoder.at(quad, 2), decoder.at(quad, 3)});
    }
  }
}

template <class V, Code kCode>
CPU_OPS_INLINE void fold_panel(const QuantizedGemm& product, const Piece& piece, Index panel) {
  constexpr int kVectors = kPanel / V::kLanes;
  typename V::Floats scales[kVectors];
  CPU_OPS_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    scales[v] = Columns<V>(*product.layout, piece, panel, v * V::kLanes).scales() * (1 / Decoder<V, kCode>::kGain);
  }
  const auto [sums, stride] = product.c;
  const float* const partial = product.partial;
  for (Index at = panel * kPanel, end = product.m * stride; at < end; at += stride) {
    CPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v)
      fold<V>(sums + at + v * V::kLanes, V::load(partial + at + v * V::kLanes), scales[v]);
  }
}

template <class V, Code kCode>
void multiply_decoded(const QuantizedGemm& product) {
  using Left = typename V::Left;
  constexpr Index kElements = (16 << 10) / sizeof(Left);
  alignas(kCacheLine) Left decoded[kElements];
  const Index width = tile_panels<V>(product.m);
  const Index stride = product.c.stride;
  Prefetcher ahead(product.next, product.panels * (product.k_end - product.k_begin) / 8, decoded);

  for (Index first = 0; first < product.panels; first += width) {
    const Index panels = min(width, product.panels - first);
    const Index most = round_down(kElements / (panels * kPanel), kChunk);
    float* const partial = product.partial + first * kPanel;
    for_each_piece(product, most, [&](const Piece& piece) CPU_OPS_INLINE_LAMBDA {
      Prefetcher local = ahead;
      for (Index p = 0; p < panels; ++p)
        decode_panel<V, kCode>(product, piece, first + p, decoded + p * most * kPanel, local);
      ahead = local;
      multiply<V, Left>({
          .a = {product.a.data + (piece.begin - product.k_begin) * kBytes<Left>, product.a.stride},
          .b = {as_bytes(decoded), most * kPanel},
          .c = {partial, stride},
          .m = product.m,
          .panels = panels,
          .k = piece.size(),
          .accumulate = piece.goes_on,
      });
      for (Index p = first; p < first + panels && piece.is_last; ++p) fold_panel<V, kCode>(product, piece, p);
    });
  }
}

// Dot instructions have to do every height of tile, or a row's bits would depend on its batch.
template <class V, Code kCode>
CPU_OPS_INLINE bool decodes_in_registers(Index rows) {
  return V::kPack == 1 && rows <= DecodingTiles<V, kCode>::kRows;
}

template <class V, Code kCode>
Index decoding_panels(Index rows) {
  return decodes_in_registers<V, kCode>(rows) ? DecodingTiles<V, kCode>::panels(rows) : tile_panels<V>(rows);
}

template <class V, Code kCode>
void multiply_decoding(const QuantizedGemm& product) {
  if constexpr (V::kPack == 1) {
    if (decodes_in_registers<V, kCode>(product.m)) {
      return TileRunner<DecodingTiles<V, kCode>>::multiply(product,
                                                           (product.k_end - product.k_begin) / kStepDepth<kCode>);
    }
  }
  multiply_decoded<V, kCode>(product);
}

}  // namespace
}  // namespace cpu_ops::quantized
