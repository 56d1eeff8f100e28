#include "core/weights/quantized.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <tuple>
#include <utility>

#include "core/parallel/arena.h"
#include "core/parallel/tasks.h"
#include "core/weights/grouped_gemm.h"
#include "core/weights/header.h"
#include "core/weights/quantized_codes.h"

namespace cpu_ops::quantized {
namespace {

constexpr const char* kOp = "pack_quantized";
constexpr std::string_view kMagic = "cpu-opsQ";

struct Header {
  LayoutId id;
  Scheme scheme;
};

// The longest groups whose sums cannot overflow int32. A zero point doubles the range of its operand.
constexpr Index kMaxGroupSize = 1 << 16;
constexpr Index kMaxAsymmetricGroupSize = 1 << 15;
static_assert(kMaxGroupSize * 128 * 255 <= INT32_MAX && kMaxAsymmetricGroupSize * 255 * 255 <= INT32_MAX);

void check_scheme(const char* op, const Scheme& scheme) {
  constexpr Index kLimit = Index{1} << 28;
  if (!is_below(scheme.n, kLimit) || !is_below(scheme.k, kLimit) || scheme.group_size < 1 ||
      scheme.group_size > kLimit || scheme.code > Code::kFloat8 || scheme.inputs > Inputs::kInt8Grouped ||
      scheme.scale_dtype > Dtype::kFloat16) {
    refuse(op, "weight has a size or a scheme that is out of range");
  }
  if (scheme.group_size < scheme.k && scheme.group_size % kChunk != 0) {
    refuse(op, "block is ", scheme.group_size, " deep, but must span all ", scheme.k, " of K or be a multiple of ",
           kChunk);
  }
  if (scheme.code == Code::kFloat8 && (scheme.has_zero_points || scheme.inputs != Inputs::kFloat)) {
    refuse(op, "values are float8, which take no zero_points and only float activations");
  }
  const Index longest = scheme.inputs == Inputs::kInt8 ? kMaxGroupSize : kMaxAsymmetricGroupSize;
  const bool sums_whole_groups = scheme.inputs == Inputs::kInt8 || scheme.inputs == Inputs::kInt8Asymmetric;
  if (sums_whole_groups && min(scheme.group_size, scheme.k) > longest) {
    refuse(op, "block is ", min(scheme.group_size, scheme.k), " deep, but int32 sums take at most ", longest);
  }
}

// Refuses NaN in float8, and integers that do not fit in int4. `bytes` is [N, width].
void check_codes(const Scheme& scheme, const char* name, const std::byte* bytes, Index width) {
  const auto* const codes = reinterpret_cast<const std::int8_t*>(bytes);
  if (scheme.code == Code::kInt8) return;
  const bool is_float = scheme.code == Code::kFloat8;
  const auto is_bad = [&](std::int8_t code) { return is_float ? (code & 0x7f) == 0x7f : code < -8 || code > 7; };
  const Index count = scheme.n * width;
  if (std::count_if(codes, codes + count, is_bad) == 0) return;  // The compiler vectorises a count, but not a search.
  const Index at = std::find_if(codes, codes + count, is_bad) - codes;
  if (is_float) refuse(kOp, name, "[", at / width, ", ", at % width, "] is NaN");
  refuse(kOp, name, "[", at / width, ", ", at % width, "] is ", +codes[at], ", but 4 bits hold -8 to 7");
}

const CodeKernels& kernels_for(const Context& context, const Scheme& scheme, Dtype dtype) {
  const Kernels& kernels = *context.isa->formats.quantized;
  const auto code = static_cast<int>(scheme.code);
  const auto type = static_cast<int>(dtype);
  return scheme.inputs == Inputs::kFloat ? kernels.float_inputs[type][code] : kernels.int8_inputs[type][code];
}

grouped::Codes grouped_codes(Code code) { return code == Code::kInt4 ? grouped::Codes::k4Bit : grouped::Codes::k8Bit; }

Layout layout_of(const Context& context, const Scheme& scheme) {
  const CodeKernels& kernels = kernels_for(context, scheme, Dtype::kFloat32);
  Layout layout = {
      .code = scheme.code,
      .inputs = scheme.inputs,
      .scale_dtype = scheme.scale_dtype,
      .code_order = kernels.code_order,
      .code_offset = kernels.code_offset,
      .k = round_up(scheme.k, kChunk),
      .group_size = round_up(scheme.group_size, kChunk),
      .record_bytes = kPanel * element_bytes(scheme.scale_dtype),
  };
  if (scheme.inputs == Inputs::kInt8Grouped) {
    layout.code_order = kQuadOrder;
    layout.code_offset = grouped::traits_of(grouped_codes(scheme.code)).bias;
  }
  const auto append_to_record = [&](Index bytes) {
    return std::exchange(layout.record_bytes, layout.record_bytes + bytes);
  };
  if (scheme.has_zero_points) layout.zero_points_at = append_to_record(kPanel);
  if (scheme.inputs == Inputs::kInt8Asymmetric) layout.sums_at = append_to_record(kPanel * sizeof(std::int32_t));
  layout.codes_at = round_up(scheme.groups() * layout.record_bytes, kCacheLine);
  layout.panel_bytes = layout.codes_at + layout.k * bytes_per_k(scheme.code);
  return layout;
}

// The first slice of a panel includes the records of all its groups.
Prefetch memory_in(const Layout& layout, const std::byte* first_panel, const Slice& slice) {
  const Index begin = slice.k.begin == 0 ? 0 : layout.codes_at + slice.k.begin * bytes_per_k(layout.code);
  const Index end = layout.codes_at + slice.k.end * bytes_per_k(layout.code);
  return {first_panel + begin, end - begin, slice.panels.size(), layout.panel_bytes};
}

// For Inputs::kInt8Grouped.
class WeightForGroupedInputs final : public grouped::GemmWeight {
 public:
  WeightForGroupedInputs(const Context& context, const Scheme& scheme, Dtype dtype, const std::byte* panels)
      : GemmWeight(context, {dtype, scheme.n, scheme.k}, grouped_codes(scheme.code), /*int8_inputs=*/true,
                   {.read_block = context.isa->formats.quantized->read_block,
                    .layout = &layout_,
                    .data = panels,
                    .panel_bytes = layout_of(context, scheme).panel_bytes,
                    .has_offsets = scheme.has_zero_points}),
        layout_(layout_of(context, scheme)) {}

  [[nodiscard]] const char* format_name() const override { return "quantised"; }

  [[nodiscard]] Prefetch memory_of(const Slice& slice) const override {
    return memory_in(layout_, panel(slice.panels.begin), slice);
  }

 private:
  Layout layout_;
};

// For all other Inputs.
class QuantizedWeight final : public Weight {
 public:
  QuantizedWeight(const Context& context, const Scheme& scheme, Dtype dtype, const std::byte* panels)
      : Weight(context, {dtype, scheme.n, scheme.k}),
        scheme_(scheme),
        layout_(layout_of(context, scheme)),
        kernels_(kernels_for(context, scheme, dtype)),
        panels_(panels) {}

  [[nodiscard]] const char* format_name() const override { return "quantised"; }

  [[nodiscard]] WeightTraits traits(const Context& /*context*/, Index /*m*/) const override {
    return {.a_bytes = kernels_.a_bytes,
            .nr_panels = kernels_.nr_panels,
            .k_multiple = 4 * kChunk,  // So that no slice cuts a group of the usual sizes in two.
            .quantizes_a = has_int8_inputs(),
            // With int8, packing A costs more and multiplying less, so the packing has to serve more columns.
            .prefers_wide_tasks = has_int8_inputs()};
  }

  void choose_slices(const Context& context, Index /*m*/, Blocking& blocking) const override {
    const Index codes = share_of(context.caches.l1, context.tuning->quantized_slice_l1);
    blocking.slice_k = max(256, codes / (blocking.slice_panels * kPanel));
  }

  [[nodiscard]] Index scratch_bytes(const Blocking& blocking) const override { return bytes_of<Scratch>(blocking); }

  // Both must want A in the same form.
  [[nodiscard]] bool pairs_with(const Weight& other) const override {
    const auto key = [](const Scheme& s) { return std::tie(s.code, s.inputs, s.input_scale, s.input_zero_point); };
    const auto* const quantized = dynamic_cast<const QuantizedWeight*>(&other);
    return quantized && key(quantized->scheme_) == key(scheme_);
  }

  // A row that is not finite gets the scale NaN, which makes all of its outputs NaN.
  [[nodiscard]] RowQuantization choose_quantization(const std::byte* row, const Scaling& scaling) const override {
    const Range range = kernels_.find_range(row, scaling.by_k, shape_.k);
    const float factor = scaling.by_row ? *scaling.by_row : 1;
    const float low = range.low * factor;
    const float high = range.high * factor;
    if (std::isnan(low)) return {low, 0};
    if (scheme_.input_scale > 0) return {scheme_.input_scale, scheme_.input_zero_point};
    const bool symmetric = scheme_.inputs == Inputs::kInt8;
    const float scale = symmetric ? std::max(high, -low) / 127 : (high - low) / 255;
    if (!std::isnormal(scale)) return {scale > 1 ? NAN : 1, 0};  // The range has overflowed, or the row is about zero.
    return {scale, symmetric ? 0 : static_cast<std::int32_t>(std::nearbyint(-128 - low / scale))};
  }

  void pack_a(const TaskState& task, Rows<const std::byte> x, Index k, const Scaling& scaling) const override {
    if (!has_int8_inputs()) return Weight::pack_a(task, x, k, scaling);
    kernels_.quantize_a({.x = x,
                         .scaling = scaling,
                         .scales = task.a_scales,
                         .zero_points = task.a_zero_points,
                         .a = task.a,
                         .prefix_sums = scratch_of(task).prefix_sums,
                         .m = task.m,
                         .k = k});
  }

  [[nodiscard]] Prefetch memory_of(const Slice& slice) const override {
    return memory_in(layout_, first_panel_of(slice), slice);
  }

  void multiply(const TaskState& task, const Slice& slice, Gemm gemm) const override {
    const auto [partial, prefix_sums] = scratch_of(task);
    kernels_.multiply({
        .layout = &layout_,
        .a = gemm.a,
        .a_k = gemm.a_k,
        .a_prefix_sums = {prefix_sums.data + gemm.a_k / kChunk, prefix_sums.stride},
        .a_zero_points = scheme_.inputs == Inputs::kInt8Asymmetric ? task.a_zero_points : nullptr,
        .b = first_panel_of(slice),
        .c = gemm.c,
        .partial = partial + (gemm.c.data - task.c.data),
        .m = gemm.m,
        .panels = gemm.panels,
        .k_begin = slice.k.begin,
        .k_end = round_up(slice.k.end, kChunk),
        .accumulate = gemm.accumulate,
        .next = gemm.next,
    });
  }

 private:
  // QuantizedGemm explains both arrays.
  struct Scratch {
    Scratch(Arena& arena, const Blocking& blocking) : partial(arena.take<float>(blocking.mc * blocking.c_stride)) {
      prefix_sums.stride = blocking.kc / kChunk + 1;
      prefix_sums.data = arena.take<std::int32_t>(blocking.mc * prefix_sums.stride);
    }

    float* partial;
    Rows<std::int32_t> prefix_sums;
  };

  static Scratch scratch_of(const TaskState& task) {
    Arena arena(task.scratch);
    return {arena, *task.blocking};
  }

  [[nodiscard]] bool has_int8_inputs() const { return scheme_.inputs != Inputs::kFloat; }

  [[nodiscard]] const std::byte* first_panel_of(const Slice& slice) const {
    return panels_ + slice.panels.begin * layout_.panel_bytes;
  }

  Scheme scheme_;
  Layout layout_;
  const CodeKernels& kernels_;
  const std::byte* panels_;
};

// Locates row `n` of a weight twice: as a column of its panel, and in the row-major arrays.
template <class PackedByte, class ArrayByte>
struct Column {
  Column(const Scheme& scheme, const Layout& layout, PackedByte* packed, Arrays<ArrayByte> arrays, Index n)
      : layout(layout),
        scale_bytes(element_bytes(scheme.scale_dtype)),
        lane(n % kPanel),
        panel(packed + kHeaderBytes<Header> + n / kPanel * layout.panel_bytes),
        codes(arrays.codes + n * scheme.k),
        scales(arrays.scales + n * scheme.groups() * scale_bytes),
        zero_points(scheme.has_zero_points ? arrays.zero_points + n * scheme.groups() : nullptr) {}

  [[nodiscard]] PackedByte* record(Index group) const { return panel + group * layout.record_bytes; }

  const Layout& layout;
  Index scale_bytes;
  Index lane;  // The column within the panel.
  PackedByte* panel;
  ArrayByte* codes;
  ArrayByte* scales;
  ArrayByte* zero_points;
};

// Calls visit(n) for each row of the weight. All columns of a panel go to one thread.
template <class Visit>
void for_each_column(const Context& context, const Scheme& scheme, const Visit& visit) {
  const Index workers = workers_for(context, scheme.n * scheme.k, kPackedElementsPerWorker);
  run_ranged(context, ceil_div(scheme.n, kPanel), workers, [&](Index panel, Index) {
    for (Index n = panel * kPanel; n < min(scheme.n, (panel + 1) * kPanel); ++n) visit(n);
  });
}

}  // namespace

Index size_bytes(const Context& context, const Scheme& scheme) {
  check_scheme(kOp, scheme);
  return kHeaderBytes<Header> + ceil_div(scheme.n, kPanel) * layout_of(context, scheme).panel_bytes;
}

void pack(const Context& context, const Scheme& scheme, Arrays<const std::byte> arrays, std::byte* out) {
  check_codes(scheme, "values", arrays.codes, scheme.k);
  if (scheme.has_zero_points) check_codes(scheme, "zero_points", arrays.zero_points, scheme.groups());
  const Header header = {LayoutId(kMagic, context), scheme};
  std::memcpy(out, &header, sizeof header);

  const Layout layout = layout_of(context, scheme);
  const CodePlaces places(layout);
  for_each_column(context, scheme, [&](Index n) {
    const Column column(scheme, layout, out, arrays, n);
    for (Index group = 0; group < scheme.groups(); ++group) {
      std::byte* const record = column.record(group);
      const auto zero = static_cast<std::int8_t>(column.zero_points ? column.zero_points[group] : std::byte{0});
      std::int32_t sum = 0;
      for (Index k = group * layout.group_size, end = min(layout.k, k + layout.group_size); k < end; k += kChunk) {
        ChunkCodes codes;
        codes.fill(zero);  // For the padding.
        std::memcpy(codes.data(), column.codes + k, min(kChunk, scheme.k - k));
        for (const std::int8_t code : codes) sum += code - zero;
        places.put(column.panel, column.lane, k, codes);
      }
      std::memcpy(record + column.lane * column.scale_bytes, column.scales + group * column.scale_bytes,
                  column.scale_bytes);
      if (column.zero_points) record[layout.zero_points_at + column.lane] = column.zero_points[group];
      if (layout.sums_at > 0) std::memcpy(record + layout.sums_at + column.lane * sizeof sum, &sum, sizeof sum);
    }
  });
}

std::optional<Scheme> read_scheme(const Context& context, const char* op, std::span<const std::byte> bytes) {
  const std::optional header = read_header<Header>(bytes, kMagic);
  if (!header) return std::nullopt;
  // Reading a bool that is neither 0 nor 1 is undefined behaviour, so look at its byte first.
  const std::byte flag = bytes[offsetof(Header, scheme) + offsetof(Scheme, has_zero_points)];
  if (flag > std::byte{1}) refuse(op, "weight has a scheme that is out of range");
  check_scheme(op, header->scheme);
  header->id.check(context, op, std::ssize(bytes), size_bytes(context, header->scheme));
  return header->scheme;
}

std::unique_ptr<Weight> open(const Context& context, const char* op, std::span<const std::byte> bytes, Dtype dtype) {
  const std::optional scheme = read_scheme(context, op, bytes);
  if (!scheme) return nullptr;
  const std::byte* const panels = bytes.data() + kHeaderBytes<Header>;
  if (scheme->inputs == Inputs::kInt8Grouped) {
    return std::make_unique<WeightForGroupedInputs>(context, *scheme, dtype, panels);
  }
  return std::make_unique<QuantizedWeight>(context, *scheme, dtype, panels);
}

void unpack(const Context& context, const Scheme& scheme, const std::byte* packed, Arrays<std::byte> arrays) {
  const Layout layout = layout_of(context, scheme);
  const CodePlaces places(layout);
  for_each_column(context, scheme, [&](Index n) {
    const Column column(scheme, layout, packed, arrays, n);
    for (Index k = 0; k < scheme.k; k += kChunk) {
      std::memcpy(column.codes + k, places.get(column.panel, column.lane, k).data(), min(kChunk, scheme.k - k));
    }
    for (Index group = 0; group < scheme.groups(); ++group) {
      const std::byte* const record = column.record(group);
      std::memcpy(column.scales + group * column.scale_bytes, record + column.lane * column.scale_bytes,
                  column.scale_bytes);
      if (column.zero_points) column.zero_points[group] = record[layout.zero_points_at + column.lane];
    }
  });
}

}  // namespace cpu_ops::quantized
