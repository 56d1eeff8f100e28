#include "core/weights/grouped.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <string>

#include "core/parallel/tasks.h"
#include "core/weights/grouped_blocks.h"
#include "core/weights/grouped_gemm.h"
#include "core/weights/header.h"

namespace cpu_ops::grouped {
namespace {

constexpr std::string_view kMagic = "cpu-opsG";

struct Header {
  LayoutId id;
  Scheme scheme;
};

Index block_at(const Layout& layout, Index k) { return layout.blocks_at + k / kBlock * layout.block_bytes; }

// Room for one block of a panel, in any float dtype.
struct alignas(kCacheLine) FloatBlock {
  std::byte bytes[kBlock * kPanel * sizeof(float)];
};

class GroupedWeight final : public GemmWeight {
 public:
  GroupedWeight(const Context& context, const Scheme& scheme, Dtype dtype, const std::byte* panels)
      : GemmWeight(context, {dtype, scheme.n, scheme.k}, scheme.type().codes, scheme.int8_inputs != 0,
                   {.read_block = context.isa->formats.grouped->read_block[static_cast<int>(scheme.type().scales)],
                    .layout = &layout_,
                    .data = panels,
                    .panel_bytes = layout_of(scheme.type(), scheme.k).panel_bytes,
                    .has_offsets = traits_of(scheme.type().scales).has_offsets}),
        layout_(layout_of(scheme.type(), scheme.k)) {}

  [[nodiscard]] const char* format_name() const override { return "quantised"; }

  [[nodiscard]] Prefetch memory_of(const Slice& slice) const override {
    const Index begin = slice.k.begin == 0 ? 0 : block_at(layout_, slice.k.begin);
    const Index end = slice.k.end == shape_.k ? layout_.panel_bytes : block_at(layout_, slice.k.end);
    return {panel(slice.panels.begin) + begin, end - begin, slice.panels.size(), layout_.panel_bytes};
  }

  void unpack_rows(const Context& context, std::span<const Index> rows, std::byte* out) const override {
    check_rows(rows, shape_.n);
    const Dequantize dequantize = context.isa->formats.grouped->dequantize[static_cast<int>(shape_.dtype)];
    const Index count = std::ssize(rows);
    const Index workers = workers_for(context, count * shape_.k, kPackedElementsPerWorker);

    // A task has kPanel rows, so that unpacking a whole weight dequantises each panel only once.
    run_ranged(context, ceil_div(count, kPanel), workers, [&](Index task, Index) {
      FloatBlock block;
      for (Index k = 0; k < shape_.k; k += kBlock) {
        for (Index i = task * kPanel; i < min((task + 1) * kPanel, count); ++i) {
          if (i % kPanel == 0 || rows[i] / kPanel != rows[i - 1] / kPanel) {
            dequantize(layout_, panels_.read_block, panels_.has_offsets, panel(rows[i] / kPanel), k, codes_,
                       block.bytes);
          }
          const auto copy_column = bytes_ == 2 ? copy_strided<2> : copy_strided<4>;
          copy_column(block.bytes + rows[i] % kPanel * bytes_, min(kBlock, shape_.k - k),
                      out + (i * shape_.k + k) * bytes_);
        }
      }
    });
  }

 private:
  template <Index kBytes>
  static void copy_strided(const std::byte* from, Index count, std::byte* to) {
    for (Index i = 0; i < count; ++i) std::memcpy(to + i * kBytes, from + i * kPanel * kBytes, kBytes);
  }

  Layout layout_;
};

// Calls visit(rows, at) for each panel, where `rows` are the weight's rows in it, and `at` is its offset.
template <class Visit>
void for_each_panel(const Context& context, const Scheme& scheme, const Layout& layout, const Visit& visit) {
  const Index workers = workers_for(context, scheme.n * scheme.k, kPackedElementsPerWorker);
  run_ranged(context, ceil_div(scheme.n, kPanel), workers, [&](Index panel, Index) {
    visit(Interval{panel * kPanel, min(scheme.n, (panel + 1) * kPanel)},
          kHeaderBytes<Header> + panel * layout.panel_bytes);
  });
}

void write_header(const Context& context, const Scheme& scheme, std::byte* out) {
  const Header header = {LayoutId(kMagic, context), scheme};
  std::memcpy(out, &header, sizeof header);
}

void check_scales(const Scheme& scheme, const std::byte* blocks, const float* row_scales) {
  constexpr const char* kOp = "pack_gguf";
  const GgufType& type = scheme.type();
  const Index per_row = ceil_div(scheme.k, type.block_k());
  for (Index i = 0, bytes = type.block_bytes(); i < scheme.n * per_row; ++i) {
    if (has_finite_scales(type, blocks + i * bytes)) continue;
    refuse(kOp, "block ", i % per_row, " of row ", i / per_row, " has a scale that is not finite, or is too large");
  }
  for (Index n = 0; row_scales && n < scheme.n; ++n) {
    if (!std::isfinite(row_scales[n])) refuse(kOp, "row_scales[", n, "] is not finite");
  }
}

}  // namespace

Index find_type(const char* op, std::string_view name) {
  const GgufType* const found = std::ranges::find(kGgufTypes, name, &GgufType::name);
  if (found != std::end(kGgufTypes)) return found - kGgufTypes;
  std::string names;
  for (const GgufType& type : kGgufTypes) names.append(names.empty() ? "" : ", ").append(type.name);
  refuse(op, "type_name is '", name, "', but must be one of ", names);
}

Index size_bytes(const char* op, const Scheme& scheme) {
  constexpr Index kLimit = Index{1} << 28;
  if (!is_below(scheme.n, kLimit) || !is_below(scheme.k, kLimit) ||
      !is_below(scheme.type_index, std::ssize(kGgufTypes)) || !is_below(scheme.int8_inputs, 2)) {
    refuse(op, "weight has a size or a scheme that is out of range");
  }
  return kHeaderBytes<Header> + ceil_div(scheme.n, kPanel) * layout_of(scheme.type(), scheme.k).panel_bytes;
}

void pack(const Context& context, const Scheme& scheme, const std::byte* blocks, const float* row_scales,
          std::byte* out) {
  check_scales(scheme, blocks, row_scales);
  write_header(context, scheme, out);
  const Layout layout = layout_of(scheme.type(), scheme.k);
  for_each_panel(context, scheme, layout, [&](Interval rows, Index at) {
    for (Index n = rows.begin; n < rows.end; ++n) {
      put_column(scheme.type(), layout, blocks + n * scheme.row_bytes(), out + at, n % kPanel);
      if (!scheme.type().has_row_scales()) continue;
      const float scale = row_scales ? row_scales[n] : 1;
      std::memcpy(out + at + n % kPanel * sizeof scale, &scale, sizeof scale);
    }
  });
}

void quantize(const Context& context, const Scheme& scheme, Dtype dtype, Rows<const std::byte> weight, std::byte* out) {
  constexpr const char* kOp = "pack_weight";
  const GgufType& type = scheme.type();
  if (type.scales != Scales::kQ4K && type.scales != Scales::kQ6K && type.codes != Codes::k8Bit) {
    refuse(kOp, "type_name is '", type.name, "', but a weight can be quantised only to Q4_K, Q5_K, Q6_K or Q8_0");
  }
  const Quantize kernel = context.isa->formats.grouped->quantize[static_cast<int>(dtype)][static_cast<int>(type.codes)];
  write_header(context, scheme, out);
  const Layout layout = layout_of(type, scheme.k);
  const Index bytes = element_bytes(dtype);
  std::atomic<bool> fits = true;
  for_each_panel(context, scheme, layout, [&](Interval rows, Index at) {
    FloatBlock block;
    for (Index k = 0; k < scheme.k; k += kBlock) {
      const Index size = min(kBlock, scheme.k - k);
      if (rows.size() < kPanel || size < kBlock) block = {};
      for (Index n = rows.begin; n < rows.end; ++n) {
        std::memcpy(block.bytes + n % kPanel * kBlock * bytes, weight.data + (n * weight.stride + k) * bytes,
                    size * bytes);
      }
      if (!kernel(block.bytes, round_up(size, kChunk), out + at + block_at(layout, k))) fits = false;
    }
  });
  if (!fits) refuse(kOp, "weight has an element that is NaN or beyond 65504, so it cannot be quantised");
}

std::optional<Scheme> read_scheme(const Context& context, const char* op, std::span<const std::byte> bytes) {
  const std::optional header = read_header<Header>(bytes, kMagic);
  if (!header) return std::nullopt;
  header->id.check(context, op, std::ssize(bytes), size_bytes(op, header->scheme));
  return header->scheme;
}

std::unique_ptr<Weight> open(const Context& context, const char* op, std::span<const std::byte> bytes, Dtype dtype) {
  const std::optional scheme = read_scheme(context, op, bytes);
  if (!scheme) return nullptr;
  return std::make_unique<GroupedWeight>(context, *scheme, dtype, bytes.data() + kHeaderBytes<Header>);
}

void unpack(const Context& context, const Scheme& scheme, const std::byte* packed, std::byte* blocks,
            float* row_scales) {
  const Layout layout = layout_of(scheme.type(), scheme.k);
  for_each_panel(context, scheme, layout, [&](Interval rows, Index at) {
    for (Index n = rows.begin; n < rows.end; ++n) {
      get_column(scheme.type(), layout, packed + at, n % kPanel, blocks + n * scheme.row_bytes());
    }
    if (scheme.type().has_row_scales()) std::memcpy(row_scales + rows.begin, packed + at, rows.size() * sizeof(float));
  });
}

}  // namespace cpu_ops::grouped
