// Moves plain arrays of codes, scales and zero points into and out of panels.
#include <algorithm>

#include "core/weights/quantized_panels.h"

namespace cpu_ops::quantized {
namespace {

constexpr const char* kOp = "pack_quantized";

// Refuses NaN in float8, and integers that do not fit in int4. `bytes` is [N, width].
void check_codes(const Scheme& scheme, const char* name, const std::byte* bytes, Index width) {
  const auto* const codes = reinterpret_cast<const std::int8_t*>(bytes);
  if (scheme.type_index == kInt8) return;
  const bool is_float = scheme.type_index == kFloat8;
  const auto is_bad = [&](std::int8_t code) { return is_float ? (code & 0x7f) == 0x7f : code < -8 || code > 7; };
  const Index count = scheme.n * width;
  if (std::count_if(codes, codes + count, is_bad) == 0) return;  // The compiler vectorises a count, but not a search.
  const Index at = std::find_if(codes, codes + count, is_bad) - codes;
  if (is_float) refuse(kOp, name, "[", at / width, ", ", at % width, "] is NaN");
  refuse(kOp, name, "[", at / width, ", ", at % width, "] is ", +codes[at], ", but 4 bits hold -8 to 7");
}

// Where group `group` of row `n` is: in the arrays, and as a column of its panel.
struct Group {
  Group(const Scheme& scheme, const Panels& panels, Index n, Index group)
      : k{group * panels.layout.record_k, min(panels.layout.k, (group + 1) * panels.layout.record_k)},
        in_arrays(n * scheme.groups() + group),
        scale_bytes(element_bytes(scheme.scale_dtype)) {
    const Place place = place_of(panels.layout, k.begin);
    scale_at = panels.at(n) + place.record + n % kPanel * scale_bytes;
    zero_point_at = panels.at(n) + place.record + kPanel * scale_bytes + n % kPanel;
    chunks_at = panels.at(n) + place.chunk;
  }

  Interval k;
  Index in_arrays;
  Index scale_bytes;
  Index scale_at;
  Index zero_point_at;
  Index chunks_at;
};

}  // namespace

void pack_arrays(const Context& context, const Scheme& scheme, Arrays<const std::byte> arrays, std::byte* out) {
  check_codes(scheme, "values", arrays.codes, scheme.k);
  if (scheme.has_zero_points != 0) check_codes(scheme, "zero_points", arrays.zero_points, scheme.groups());
  const Panels panels(context, scheme);
  panels.write_header(out);
  const auto load_row = context.isa->formats.quantized->load_row[static_cast<int>(scheme.scale_dtype)];
  const int bias = panels.layout.bias;

  // Returns the sum of the group's weights.
  const auto put_group = [&](Index n, const Group& group) {
    const std::byte* const scale = arrays.scales + group.in_arrays * group.scale_bytes;
    std::memcpy(out + group.scale_at, scale, group.scale_bytes);
    if (scheme.has_zero_points != 0) out[group.zero_point_at] = arrays.zero_points[group.in_arrays];
    const auto zero = static_cast<std::int8_t>(scheme.has_zero_points != 0 ? out[group.zero_point_at] : std::byte{0});
    Index sum = 0;
    std::byte* chunk = out + group.chunks_at;
    for (Index k = group.k.begin; k < group.k.end; k += kChunk, chunk += panels.layout.chunk_bytes) {
      std::array<std::int8_t, kChunk> values;
      values.fill(zero);  // For the padding.
      std::memcpy(values.data(), arrays.codes + n * scheme.k + k, min(kChunk, scheme.k - k));
      for (std::int8_t& value : values) {
        sum += value - zero;
        value = static_cast<std::int8_t>(value + bias);
      }
      ChunkCodes codes = {};
      std::memcpy(codes.data(), values.data(), kChunk);
      panels.put(chunk, n % kPanel, codes);
    }
    if (scheme.inputs != Inputs::kInt8Asymmetric) return 0.0;
    float widened[kRotationK];
    load_row(scale, 1, /*rotates=*/false, widened);
    return static_cast<double>(sum) * widened[0];
  };
  panels.for_each([&](Interval rows) {
    for (Index n = rows.begin; n < rows.end; ++n) {
      double sum = 0;
      for (Index group = 0; group < scheme.groups(); ++group) sum += put_group(n, {scheme, panels, n, group});
      const auto rounded = static_cast<float>(sum);
      if (panels.layout.blocks_at > 0)
        std::memcpy(out + panels.at(n) + n % kPanel * sizeof rounded, &rounded, sizeof rounded);
    }
  });
}

void unpack_arrays(const Context& context, const Scheme& scheme, const std::byte* packed, Arrays<std::byte> arrays) {
  const Panels panels(context, scheme);
  const int bias = panels.layout.bias;
  const auto get_group = [&](Index n, const Group& group) {
    std::memcpy(arrays.scales + group.in_arrays * group.scale_bytes, packed + group.scale_at, group.scale_bytes);
    if (scheme.has_zero_points != 0) arrays.zero_points[group.in_arrays] = packed[group.zero_point_at];
    const std::byte* chunk = packed + group.chunks_at;
    for (Index k = group.k.begin; k < group.k.end; k += kChunk, chunk += panels.layout.chunk_bytes) {
      const ChunkCodes codes = panels.get(chunk, n % kPanel);
      std::ranges::transform(std::as_bytes(std::span(codes[0])).first(min(kChunk, scheme.k - k)),
                             arrays.codes + n * scheme.k + k,
                             [&](std::byte code) { return static_cast<std::byte>(std::to_integer<int>(code) - bias); });
    }
  };
  panels.for_each([&](Interval rows) {
    for (Index n = rows.begin; n < rows.end; ++n) {
      for (Index group = 0; group < scheme.groups(); ++group) get_group(n, {scheme, panels, n, group});
    }
  });
}

}  // namespace cpu_ops::quantized
