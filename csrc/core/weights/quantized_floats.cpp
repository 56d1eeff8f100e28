// Quantises a float weight into panels, and dequantises its rows again.
#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>

#include "core/weights/quantized_panels.h"

namespace cpu_ops::quantized {
namespace {

// Writes what the codes of a chunk are multiplied by their scale as.
void write_values(const CodeTraits& traits, int bias, const ChunkCodes& codes, float* out) {
  std::uint8_t planes[2][kChunk];
  std::memcpy(planes, codes.data(), sizeof planes);
  const auto code = [&](Index i) { return planes[0][i] | planes[1][i] << traits.low_bits; };
  if (traits.has_table) {
    for (Index i = 0; i < kChunk; ++i) out[i] = traits.table[code(i)];
  } else {
    for (Index i = 0; i < kChunk; ++i) out[i] = static_cast<float>(code(i) - bias);
  }
}

}  // namespace

void quantize(const Context& context, const Scheme& scheme, Dtype dtype, Rows<const std::byte> weight, std::byte* out) {
  constexpr const char* kOp = "pack_weight";
  constexpr float kLargestHalf = 65504;
  const Type& type = scheme.type();
  const Kernels& kernels = *context.isa->formats.quantized;
  const Quantize kernel = kernels.quantize[static_cast<int>(type.codes)][static_cast<int>(type.scales)];
  if (!kernel) refuse(kOp, "type_name is '", type.name, "', but a weight cannot be quantised to that");
  const auto load_row = kernels.load_row[static_cast<int>(dtype)];
  const Panels panels(context, scheme);
  panels.write_header(out);
  std::atomic<bool> fits = true;
  panels.for_each([&](Interval rows) {
    std::byte* const panel = out + panels.at(rows.begin);
    for (Index k = 0; k < scheme.k && fits; k += kBlock) {
      alignas(kCacheLine) float block[kPanel * kBlock] = {};
      const auto load_block = [&](bool rotates) {
        for (Index n = rows.begin; n < rows.end; ++n) {
          load_row(weight.data + (n * weight.stride + k) * element_bytes(dtype), min(kBlock, scheme.k - k), rotates,
                   block + n % kPanel * kBlock);
        }
      };
      load_block(false);
      if (std::ranges::count_if(block, [](float x) { return std::abs(x) <= kLargestHalf; }) < std::ssize(block)) {
        fits = false;
        return;
      }
      if (type.is_rotated) load_block(true);

      const Place place = place_of(panels.layout, k);
      const Index size = min(kBlock, panels.layout.k - k);
      BlockCodes codes;
      kernel(block, size, panel + place.record, codes);
      for (Index i = 0; i < size / kChunk * kPanel; ++i) {
        const auto [chunk, column] = std::pair(i / kPanel, i % kPanel);
        ChunkCodes quads;
        for (Index j = 0; j < 16; ++j) quads[j / 8][j % 8] = codes.planes[j / 8][8 * chunk + j % 8][column];
        panels.put(panel + place.chunk + chunk * panels.layout.chunk_bytes, column, quads);
      }
    }
  });
  if (!fits) refuse(kOp, "weight has an element that is NaN or beyond 65504, so it cannot be quantised");
}

// With offsets, scale * code + offset is rounded only once, since the product is exact. The GEMM's centred offsets have
// been rounded already, so this asks for the stored ones, through a layout with no bias.
void dequantize_rows(const Context& context, const Scheme& scheme, const std::byte* packed, std::span<const Index> rows,
                     Dtype dtype, std::byte* out) {
  const Type& type = scheme.type();
  const Kernels& kernels = *context.isa->formats.quantized;
  const CodeTraits traits = traits_of(type.codes);
  const Index group = traits_of(type.scales).group;
  const Panels panels(context, scheme);
  Layout layout = panels.layout;
  if (layout.has_offsets) layout.bias = 0;

  const Index workers = workers_for(context, std::ssize(rows) * scheme.k, kPackedElementsPerWorker);
  run_ranged(context, std::ssize(rows), workers, [&](Index i, Index) {
    const std::byte* const panel = packed + panels.at(rows[i]);
    const Index column = rows[i] % kPanel;
    for (Index k = 0; k < scheme.k; k += kBlock) {
      const Place place = place_of(layout, k);
      const Index size = min(kBlock, layout.k - k);
      alignas(kCacheLine) float factors[kBlock / 16][kFactorKinds][kPanel];
      kernels.read_factors[static_cast<int>(type.scales)]({&layout, k, place.record, size, group, kPanel}, panel,
                                                          factors[0][0]);
      float values[kBlock];
      for (Index chunk = 0; chunk < size / kChunk; ++chunk) {
        ChunkCodes codes = panels.get(panel + place.chunk + chunk * layout.chunk_bytes, column);
        for (Index quad = 0; traits.shares_high_bit && quad < kChunk / 4; ++quad) {
          codes[1][quad] = std::bit_cast<std::uint32_t>(factors[2 * chunk][kHighBits][column]) >> quad / 2 & kEachByte;
        }
        write_values(traits, layout.bias, codes, values + chunk * kChunk);
      }
      for (Index first = 0, g = 0; first < size; first += group, ++g) {
        const std::span part(values + first, min(group, size - first));
        for (float& value : part) value *= factors[g][kScale][column];
        for (float& value : layout.has_offsets ? part : part.first(0)) value += factors[g][kOffset][column];
      }
      if (type.is_rotated) kernels.rotate_back(values, size);
      context.kernels(dtype).rowwise.apply_epilogue({.c = {values},
                                                     .out = {out + (i * scheme.k + k) * element_bytes(dtype)},
                                                     .m = 1,
                                                     .n = min(kBlock, scheme.k - k)});
    }
  });
}

}  // namespace cpu_ops::quantized
