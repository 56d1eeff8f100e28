#include "core/quantized_weight.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/error.h"
#include "core/layout_id.h"
#include "core/tasks.h"

namespace cpu_ops {
namespace {

constexpr const char* kOp = "pack_quantized";
constexpr std::string_view kMagic = "cpu-opsQ";
constexpr Index kCodesPerWorker = 1 << 15;

struct Header {
  LayoutId id;
  Scheme scheme;
};
constexpr Index kHeaderBytes = round_up(sizeof(Header), kCacheLine);

// A group's sum stays inside int32 at the extremes. A zero point doubles the range of its side.
constexpr Index kLongestGroup = 1 << 16;
constexpr Index kLongestAsymmetricGroup = 1 << 15;
static_assert(kLongestGroup * 128 * 255 <= INT32_MAX && kLongestAsymmetricGroup * 255 * 255 <= INT32_MAX);

void check(const char* op, const Scheme& scheme) {
  const auto fits = [](Index size) { return size >= 0 && size < Index{1} << 28; };
  if (!fits(scheme.columns) || !fits(scheme.depth) || !fits(scheme.group - 1) || scheme.code > Code::kFloat8 ||
      scheme.inputs > Inputs::kInt8Asymmetric || scheme.scale_dtype > Dtype::kFloat16) {
    refuse(op, "weight has a size or a scheme that is out of range");
  }
  if (scheme.group < scheme.depth && scheme.group % kChunk != 0) {
    refuse(op, "block is ", scheme.group, " deep, but must span all ", scheme.depth, " of K or be a multiple of ",
           kChunk);
  }
  if (scheme.code == Code::kFloat8 && (scheme.has_zero_points || scheme.inputs != Inputs::kFloat)) {
    refuse(op, "values are float8, which take no zero_points and only float activations");
  }
  const Index longest = scheme.inputs == Inputs::kInt8 ? kLongestGroup : kLongestAsymmetricGroup;
  if (scheme.inputs != Inputs::kFloat && min(scheme.group, scheme.depth) > longest) {
    refuse(op, "block is ", min(scheme.group, scheme.depth), " deep, but int32 sums take at most ", longest);
  }
}

QuantizedLayout layout_of(const Context& context, const Scheme& scheme) {
  QuantizedLayout layout = {
      .code = scheme.code,
      .inputs = scheme.inputs,
      .scale_dtype = scheme.scale_dtype,
      .offset = kernels_for(context, scheme, Dtype::kFloat32).offset,
      .depth = round_up(scheme.depth, kChunk),
      .group = round_up(scheme.group, kChunk),
      .record_bytes = kPanel * context.kernels(scheme.scale_dtype).element_bytes,
  };
  if (scheme.has_zero_points) layout.zero_points_at = std::exchange(layout.record_bytes, layout.record_bytes + kPanel);
  if (scheme.inputs == Inputs::kInt8Asymmetric) {
    layout.sums_at = std::exchange(layout.record_bytes, layout.record_bytes + kPanel * 4);
  }
  layout.codes_at = round_up(scheme.groups() * layout.record_bytes, kCacheLine);
  layout.panel_bytes = layout.codes_at + layout.depth * kPanel / (scheme.code == Code::kInt4 ? 2 : 1);
  return layout;
}

// One column of a weight, in its panel and in the dense arrays.
template <class Packed, class Dense>
struct Column {
  Column(const Context& context, const Scheme& scheme, const QuantizedLayout& layout, Packed* panels,
         QuantizedArrays<Dense> arrays, Index n)
      : layout(layout),
        scale_bytes(context.kernels(scheme.scale_dtype).element_bytes),
        lane(n % kPanel),
        panel(panels + n / kPanel * layout.panel_bytes),
        codes(arrays.codes + n * scheme.depth),
        scales(arrays.scales + n * scheme.groups() * scale_bytes),
        zero_points(scheme.has_zero_points ? arrays.zero_points + n * scheme.groups() : nullptr) {}

  [[nodiscard]] Packed* record(Index group) const { return panel + group * layout.record_bytes; }

  // The byte of depth k, and how far up it the code lies.
  [[nodiscard]] std::pair<Packed*, int> code(Index k) const {
    Packed* const first = panel + layout.codes_at;
    if (layout.code == Code::kFloat8) return {first + k * kPanel + lane, 0};
    if (layout.code == Code::kInt8) return {first + ((k >> 2) * kPanel + lane) * 4 + (k & 3), 0};
    return {first + ((k >> 3) * kPanel + lane) * 4 + (k & 3), k & 4};
  }

  const QuantizedLayout layout;
  Index scale_bytes;
  Index lane;
  Packed* panel;
  Dense* codes;
  Dense* scales;
  Dense* zero_points;
};

template <class Visit>
void for_each_column(const Context& context, const Scheme& scheme, const Visit& visit) {
  const Index workers = workers_for(context, scheme.columns * scheme.depth, kCodesPerWorker);
  run_ranged(context, ceil_div(scheme.columns, kPanel), workers, [&](Index panel, Index) {
    for (Index n = panel * kPanel; n < min(scheme.columns, (panel + 1) * kPanel); ++n) visit(n);
  });
}

void check_codes(const Scheme& scheme, const char* name, const std::byte* bytes, Index width) {
  const auto* const codes = reinterpret_cast<const std::int8_t*>(bytes);
  if (scheme.code == Code::kInt8) return;
  const bool is_float = scheme.code == Code::kFloat8;
  const auto is_bad = [&](std::int8_t code) { return is_float ? (code & 0x7f) == 0x7f : code < -8 || code > 7; };
  const Index count = scheme.columns * width;
  if (std::count_if(codes, codes + count, is_bad) == 0) return;  // Unlike a search, this is vectorised.
  const Index at = std::find_if(codes, codes + count, is_bad) - codes;
  if (is_float) refuse(kOp, name, "[", at / width, ", ", at % width, "] is NaN");
  refuse(kOp, name, "[", at / width, ", ", at % width, "] is ", +codes[at], ", but 4 bits hold -8 to 7");
}

}  // namespace

const QuantizedKernels& kernels_for(const Context& context, const Scheme& scheme, Dtype dtype) {
  const Kernels& kernels = context.kernels(dtype);
  const auto code = static_cast<int>(scheme.code);
  return scheme.inputs == Inputs::kFloat ? kernels.decoding[code] : kernels.integer[code];
}

Index quantized_bytes(const Context& context, const Scheme& scheme) {
  check(kOp, scheme);
  return kHeaderBytes + ceil_div(scheme.columns, kPanel) * layout_of(context, scheme).panel_bytes;
}

void pack_quantized(const Context& context, const Scheme& scheme, QuantizedArrays<const std::byte> arrays,
                    std::byte* out) {
  check_codes(scheme, "values", arrays.codes, scheme.depth);
  if (scheme.has_zero_points) check_codes(scheme, "zero_points", arrays.zero_points, scheme.groups());
  const Header header = {LayoutId(kMagic, context), scheme};
  std::memcpy(out, &header, sizeof header);

  const QuantizedLayout layout = layout_of(context, scheme);
  for_each_column(context, scheme, [&](Index n) {
    const Column column(context, scheme, layout, out + kHeaderBytes, arrays, n);
    const Index depth = scheme.depth;
    for (Index group = 0; group < scheme.groups(); ++group) {
      std::byte* const record = column.record(group);
      const int zero = column.zero_points ? static_cast<std::int8_t>(column.zero_points[group]) : 0;
      std::int32_t sum = 0;
      for (Index k = group * layout.group, end = min(layout.depth, k + layout.group); k < end; ++k) {
        const int code = k < depth ? static_cast<std::int8_t>(column.codes[k]) : zero;
        const auto [byte, shift] = column.code(k);
        *byte |= static_cast<std::byte>(code + column.layout.offset) << shift;
        sum += code - zero;
      }
      std::memcpy(record + column.lane * column.scale_bytes, column.scales + group * column.scale_bytes,
                  column.scale_bytes);
      if (column.zero_points) record[layout.zero_points_at + column.lane] = column.zero_points[group];
      if (layout.sums_at > 0) std::memcpy(record + layout.sums_at + column.lane * sizeof sum, &sum, sizeof sum);
    }
  });
}

std::optional<QuantizedWeight> open_quantized(const Context& context, const char* op,
                                              std::span<const std::byte> bytes) {
  const std::optional found = read_header<Header>(bytes, kMagic);
  if (!found) return std::nullopt;
  const Header& header = *found;
  const std::byte flag = bytes[offsetof(Header, scheme) + offsetof(Scheme, has_zero_points)];
  if (flag > std::byte{1}) refuse(op, "weight has a scheme that is out of range");  // It would be no bool.
  check(op, header.scheme);
  header.id.check(context, op, std::ssize(bytes), quantized_bytes(context, header.scheme));
  return QuantizedWeight{header.scheme, layout_of(context, header.scheme), bytes.data() + kHeaderBytes};
}

void unpack_quantized(const Context& context, const QuantizedWeight& weight, QuantizedArrays<std::byte> arrays) {
  const int mask = weight.scheme.code == Code::kInt4 ? 0xf : 0xff;
  for_each_column(context, weight.scheme, [&](Index n) {
    const Column column(context, weight.scheme, weight.layout, weight.panels, arrays, n);
    for (Index k = 0; k < weight.scheme.depth; ++k) {
      const auto [byte, shift] = column.code(k);
      column.codes[k] = static_cast<std::byte>((static_cast<int>(*byte) >> shift & mask) - column.layout.offset);
    }
    for (Index group = 0; group < weight.scheme.groups(); ++group) {
      const std::byte* const record = column.record(group);
      std::memcpy(column.scales + group * column.scale_bytes, record + column.lane * column.scale_bytes,
                  column.scale_bytes);
      if (column.zero_points) column.zero_points[group] = record[column.layout.zero_points_at + column.lane];
    }
  });
}

}  // namespace cpu_ops
