#include "core/weights/quantized_panels.h"

#include <numeric>

namespace cpu_ops::quantized {

Method method_for(const Context& context, const Scheme& scheme, Dtype dtype) {
  const Type& type = scheme.type();
  const auto kernels_for = [&](AType a_type, Codes codes) {
    return &context.isa->formats.quantized
                ->gemm[static_cast<int>(dtype)][static_cast<int>(a_type)][static_cast<int>(codes)];
  };
  const Index group = type.has_blocks() ? traits_of(type.scales).group : layout_of(context, scheme).record_k;
  AType a_type = scheme.inputs == Inputs::kFloat ? AType::kFloat : AType::kInteger;
  if (scheme.inputs == Inputs::kGrouped) {
    if (type.scales == Scales::kMultipliersAsScales) {
      const Codes codes = type.codes == Codes::k4Bit ? Codes::k4BitToInt8 : Codes::k5BitToInt8;
      const GemmKernels* const by_block = kernels_for(AType::kInteger, codes);
      if (by_block->multiply) return {by_block, Scales::kMultipliers, kBlock};
    }
    if (!type.has_blocks() || group < kBlock) a_type = AType::kIntegerByChunk;
  }
  const GemmKernels* const kernels = kernels_for(a_type, type.codes);
  return {kernels, type.scales, std::gcd(group, kernels->max_span)};
}

Layout layout_of(const Context& context, const Scheme& scheme) {
  const Type& type = scheme.type();
  const Index decoded_k = context.isa->formats.quantized->decoded_k;
  Layout layout = {
      .k = round_up(scheme.k, type.is_rotated ? kRotationK : kChunk),
      .chunk_bytes = chunk_bytes(type.codes),
      .blocks_at = type.has_row_scales() || scheme.inputs == Inputs::kInt8Asymmetric ? kCacheLine : 0,
      .bias = traits_of(type.codes).bias,
  };
  if (type.has_blocks()) {
    layout.block_k = decoded_k;
    layout.record_k = type.block_k();
    layout.record_bytes = kPanel * type.record_bytes();
    layout.has_offsets = traits_of(type.scales).has_offsets;
  } else {
    layout.block_k = round_up(max(1, scheme.k), decoded_k);  // Groups may have any size, so all of K is one block.
    layout.record_k = scheme.group_size < scheme.k ? scheme.group_size : layout.block_k;
    layout.record_bytes = kPanel * (element_bytes(scheme.scale_dtype) + scheme.has_zero_points);
    layout.has_offsets = scheme.has_zero_points != 0;
    layout.scale_dtype = scheme.scale_dtype;
  }
  layout.block_bytes = round_up(ceil_div(layout.block_k, layout.record_k) * layout.record_bytes, kCacheLine) +
                       layout.block_k / kChunk * layout.chunk_bytes;
  layout.panel_bytes =
      layout.k == 0 ? layout.blocks_at : place_of(layout, layout.k - kChunk).chunk + layout.chunk_bytes;
  return layout;
}

Panels::Panels(const Context& context, const Scheme& scheme)
    : layout(layout_of(context, scheme)),
      context_(context),
      scheme_(scheme),
      bits_{traits_of(scheme.type().codes).low_bits, traits_of(scheme.type().codes).high_bits} {
  const CodeOrder order = method_for(context, scheme, Dtype::kFloat32).kernels->code_order;
  if (order.is_signed) sign_bits_ = kEachByte << (bits_[0] - 1);
  for (int column = 0; column < 4; ++column) {
    for (int plane = 0; plane < 2; ++plane) {
      for (int quad = 0; quad < kChunk / 4; ++quad) {
        const int slot = order.pairs_quads ? quad / 2 * 2 + column / 2 : quad;
        const int lane = order.pairs_quads ? column % 2 * 2 + quad % 2 : column;
        const int line = plane * bits_[0] + slot * bits_[plane] / 8;
        places_[column][plane][quad] = {line * static_cast<int>(kCacheLine) + 4 * lane, slot * bits_[plane] % 8};
      }
    }
  }
}

void Panels::put(std::byte* chunk, Index column, const ChunkCodes& codes) const {
  if (scheme_.type_index == kFloat8) {
    const auto bytes = std::as_bytes(std::span(codes[0]));
    for (Index k = 0; k < kChunk; ++k) chunk[k * kPanel + column] = bytes[k];
    return;
  }
  chunk += column / 4 * 16;
  for (Index plane = 0; plane < 2 && bits_[plane] > 0; ++plane) {
    for (Index quad = 0; quad < kChunk / 4; ++quad) {
      const auto [at, shift] = places_[column % 4][plane][quad];
      add_to_word(chunk + at, (codes[plane][quad] ^ sign_bits_) << shift);
    }
  }
}

ChunkCodes Panels::get(const std::byte* chunk, Index column) const {
  ChunkCodes codes = {};
  if (scheme_.type_index == kFloat8) {
    const auto bytes = std::as_writable_bytes(std::span(codes[0]));
    for (Index k = 0; k < kChunk; ++k) bytes[k] = chunk[k * kPanel + column];
    return codes;
  }
  chunk += column / 4 * 16;
  for (Index plane = 0; plane < 2 && bits_[plane] > 0; ++plane) {
    const std::uint32_t mask = ((1U << bits_[plane]) - 1) * kEachByte;
    for (Index quad = 0; quad < kChunk / 4; ++quad) {
      const auto [at, shift] = places_[column % 4][plane][quad];
      codes[plane][quad] = (load_word(chunk + at) >> shift & mask) ^ sign_bits_;
    }
  }
  return codes;
}

void Panels::write_header(std::byte* out) const {
  const Header header = {LayoutId(kMagic, context_), scheme_};
  std::memcpy(out, &header, sizeof header);
}

}  // namespace cpu_ops::quantized
