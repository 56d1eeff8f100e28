#include <algorithm>
#include <cmath>
#include <tuple>

#include "core/weights/quantized_panels.h"

namespace cpu_ops::quantized {
namespace {

void check_scheme(const char* op, const Scheme& scheme) {
  constexpr Index kLimit = Index{1} << 28;
  if (!is_below(scheme.n, kLimit) || !is_below(scheme.k, kLimit) || !is_below(scheme.type_index, std::ssize(kTypes)) ||
      !is_below(scheme.group_size - 1, kLimit) || scheme.inputs > Inputs::kGrouped ||
      scheme.scale_dtype > Dtype::kFloat16 || scheme.has_zero_points > 1) {
    refuse(op, "weight has a size or a scheme that is out of range");
  }
  const Type& type = scheme.type();
  if (type.has_blocks()) {
    if (scheme.inputs == Inputs::kGrouped || (scheme.inputs == Inputs::kFloat && type.codes != Codes::k12Bit)) return;
    refuse(op, "weight is ", type.name, ", which does not take these activations");
  }
  if (scheme.group_size < scheme.k && scheme.group_size % kChunk != 0) {
    refuse(op, "block is ", scheme.group_size, " deep, but must span all ", scheme.k, " of K or be a multiple of ",
           kChunk);
  }
  if (scheme.type_index == kFloat8 && (scheme.has_zero_points != 0 || scheme.inputs != Inputs::kFloat)) {
    refuse(op, "values are float8, which take no zero_points and only float activations");
  }
}

class QuantizedWeight final : public Weight {
 public:
  QuantizedWeight(const Context& context, const Scheme& scheme, Dtype dtype, const std::byte* packed)
      : Weight(context, {dtype, scheme.n, scheme.k}),
        format_(*context.isa->formats.quantized),
        scheme_(scheme),
        layout_(layout_of(context, scheme)),
        method_(method_for(context, scheme, dtype)),
        in_place_rows_(context.tuning->quantized_in_place_rows),
        packed_(packed) {}

  [[nodiscard]] const char* format_name() const override { return "quantised"; }

  // Packing A costs more than for float weights, so it has to serve more columns.
  [[nodiscard]] WeightTraits traits(const Context& /*context*/, Index /*m*/) const override {
    return {.a_bytes = method_.kernels->a_bytes,
            .nr_panels = method_.kernels->nr_panels,
            .k_multiple = max(kBlock, method_.span),
            .quantizes_a = has_row_scales(),
            .can_share_a = true,
            .prefers_wide_tasks = true};
  }

  void choose_slices(const Context& context, Index /*m*/, Blocking& blocking) const override {
    const Index bytes = share_of(context.caches.l1, context.tuning->quantized_slice_l1);
    blocking.slice_k = max(kBlock, bytes / (blocking.slice_panels * layout_.chunk_bytes) * kChunk);
  }

  // A microkernel may read a whole vector of terms where its rows have fewer.
  [[nodiscard]] Index scratch_bytes(const Blocking& blocking) const override {
    return blocking.mc * terms_stride(blocking) * Index{sizeof(float)} + kASlackBytes;
  }

  // Both must want A in the same form.
  [[nodiscard]] bool pairs_with(const Weight& other) const override {
    const auto key = [](const QuantizedWeight& w) {
      return std::tie(w.method_.kernels, w.method_.span, w.layout_.has_offsets, w.scheme_.type().is_rotated,
                      w.scheme_.inputs, w.scheme_.input_scale, w.scheme_.input_zero_point);
    };
    const auto* const quantized = dynamic_cast<const QuantizedWeight*>(&other);
    return quantized && key(*quantized) == key(*this);
  }

  // A row that is not finite gets the scale NaN, which makes all of its outputs NaN.
  [[nodiscard]] RowQuantization choose_quantization(const std::byte* row, const Norm& norm) const override {
    const auto [low, high] = format_.find_range[static_cast<int>(shape_.dtype)](row, norm, shape_.k);
    if (std::isnan(low)) return {low, 0};
    if (scheme_.input_scale > 0) return {scheme_.input_scale, scheme_.input_zero_point};
    const bool symmetric = scheme_.inputs == Inputs::kInt8;
    const float scale = symmetric ? std::max(high, -low) / 127 : (high - low) / 255;
    if (!std::isnormal(scale)) return {scale > 1 ? NAN : 1, 0};  // The range has overflowed, or the row is about zero.
    return {scale, symmetric ? 0 : static_cast<std::int32_t>(std::nearbyint(-128 - low / scale))};
  }

  void pack_a(const TaskState& task, Rows<const std::byte> x, Index k, const Norm& norm) const override {
    method_.kernels->pack_a({.a = packed_a(task),
                             .x = x,
                             .norm = norm,
                             .k = k,
                             .rotates = scheme_.type().is_rotated,
                             .part = task.rows_to_pack,
                             .scales = task.a_scales,
                             .zero_points = task.a_zero_points});
  }

  // A slice that starts a block includes all the block's records.
  [[nodiscard]] Prefetch memory_of(const Slice& slice) const override {
    const auto edge = [&](Index k) {
      if (k == 0 || k == shape_.k) return k == 0 ? 0 : layout_.panel_bytes;
      const Place place = place_of(layout_, k);
      return k % layout_.block_k == 0 ? place.record : place.chunk;
    };
    const Index begin = edge(slice.k.begin);
    const Index bytes = edge(slice.k.end) - begin;
    if (bytes == layout_.panel_bytes) return {first_panel(slice), slice.panels.size() * bytes};
    return {first_panel(slice) + begin, bytes, slice.panels.size(), layout_.panel_bytes};
  }

  void multiply(const TaskState& task, const Slice& slice, Gemm gemm) const override {
    if (scheme_.inputs == Inputs::kInt8Asymmetric && !gemm.accumulate) {
      start_from_zero_points(task, first_panel(slice), gemm);
      gemm.accumulate = true;
    }
    method_.kernels->multiply({
        .a = packed_a(task),
        .a_k = gemm.a_k,
        .layout = &layout_,
        .read_factors = format_.read_factors[static_cast<int>(method_.scales)],
        .b = first_panel(slice),
        .c = gemm.c,
        .panels = gemm.panels,
        .k_begin = slice.k.begin,
        .k_end = slice.k.end == shape_.k ? layout_.k : slice.k.end,
        .accumulate = gemm.accumulate,
        .next = gemm.next,
    });
  }

  void unpack_rows(const Context& context, std::span<const Index> rows, std::byte* out) const override {
    if (!scheme_.type().has_blocks()) return Weight::unpack_rows(context, rows, out);
    check_rows(rows, shape_.n);
    dequantize_rows(context, scheme_, packed_, rows, shape_.dtype, out);
  }

 private:
  [[nodiscard]] bool has_row_scales() const {
    return scheme_.inputs == Inputs::kInt8 || scheme_.inputs == Inputs::kInt8Asymmetric;
  }

  [[nodiscard]] Index terms_stride(const Blocking& blocking) const {
    return kTermKinds * ceil_div(blocking.kc, method_.span);
  }

  [[nodiscard]] PackedA packed_a(const TaskState& task) const {
    return {.values = task.a,
            .terms = {reinterpret_cast<float*>(task.scratch), terms_stride(*task.blocking)},
            .m = task.m,
            .span = method_.span,
            .has_row_scales = has_row_scales(),
            .has_sums = layout_.has_offsets && method_.scales != Scales::kMultipliers,
            .in_place_rows = in_place_rows_};
  }

  [[nodiscard]] const std::byte* first_panel(const Slice& slice) const {
    return packed_ + kHeaderBytes<Header> + slice.panels.begin * layout_.panel_bytes;
  }

  // (a - zero point) . w = a . w - zero point * sum(w), and each panel starts with those sums.
  void start_from_zero_points(const TaskState& task, const std::byte* panel, const Gemm& gemm) const {
    for (Index p = 0; p < gemm.panels; ++p, panel += layout_.panel_bytes) {
      float sums[kPanel];
      std::memcpy(sums, panel, sizeof sums);
      for (Index r = 0; r < gemm.m; ++r) {
        const auto factor = static_cast<float>(-task.a_zero_points[r]);
        std::ranges::transform(sums, gemm.c.data + r * gemm.c.stride + p * kPanel, [&](float x) { return factor * x; });
      }
    }
  }

  const Kernels& format_;
  Scheme scheme_;
  Layout layout_;
  Method method_;
  Index in_place_rows_;
  const std::byte* packed_;
};

}  // namespace

Index size_bytes(const Context& context, const char* op, const Scheme& scheme) {
  check_scheme(op, scheme);
  return kHeaderBytes<Header> + ceil_div(scheme.n, kPanel) * layout_of(context, scheme).panel_bytes;
}

std::optional<Scheme> read_scheme(const Context& context, const char* op, std::span<const std::byte> bytes) {
  const std::optional header = read_header<Header>(bytes, kMagic);
  if (!header) return std::nullopt;
  header->id.check(context, op, std::ssize(bytes), size_bytes(context, op, header->scheme));
  return header->scheme;
}

std::unique_ptr<Weight> open(const Context& context, const char* op, std::span<const std::byte> bytes, Dtype dtype) {
  const std::optional scheme = read_scheme(context, op, bytes);
  return scheme ? std::make_unique<QuantizedWeight>(context, *scheme, dtype, bytes.data()) : nullptr;
}

}  // namespace cpu_ops::quantized
