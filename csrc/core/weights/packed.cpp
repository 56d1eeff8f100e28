#include "core/weights/packed.h"

#include <cstring>
#include <string_view>

#include "contract/formats/packed.h"
#include "core/parallel/tasks.h"
#include "core/weights/header.h"

namespace cpu_ops::packed {
namespace {

constexpr std::string_view kMagic = "cpu-ops1";
constexpr Index kSizeLimit = Index{1} << 30;

struct Header {
  LayoutId id;
  Index dtype;
  Index n;
  Index k;
};

class PackedWeight final : public Weight {
 public:
  PackedWeight(const Context& context, const WeightShape& shape, const std::byte* panels)
      : Weight(context, shape), panels_{panels, panel_stride(context, shape)} {}

  [[nodiscard]] const char* format_name() const override { return "packed"; }

  void choose_slices(const Context& context, Index /*m*/, Blocking& blocking) const override {
    const bool is_one_pass = blocking.mc <= gemm_.mr;
    blocking.prefetch = !is_one_pass || blocking.slice_panels < context.tuning->hardware_prefetch_streams;
    blocking.slice_k = blocking.prefetch ? slice_k(context, shape_.dtype, blocking.slice_panels) : blocking.kc;
  }

  [[nodiscard]] Prefetch memory_of(const Slice& slice) const override {
    return {start_of(slice), slice.k.size() * kPanel * bytes_, slice.panels.size(), panels_.stride * bytes_};
  }

  void multiply(const TaskState& /*task*/, const Slice& slice, Gemm gemm) const override {
    gemm.b = {start_of(slice), panels_.stride};
    gemm_.multiply(gemm);
  }

  void unpack_rows(const Context& context, std::span<const Index> rows, std::byte* out) const override {
    const auto get_panel = [&](Index panel, std::byte*) { return panels_.data + panel * panels_.stride * bytes_; };
    packed::unpack_rows(context, shape_, rows, out, 0, get_panel);
  }

 private:
  [[nodiscard]] const std::byte* start_of(const Slice& slice) const {
    return panels_.data + (slice.panels.begin * panels_.stride + slice.k.begin * kPanel) * bytes_;
  }

  Rows<const std::byte> panels_;
};

}  // namespace

Index panel_stride(const Context& context, const WeightShape& shape) {
  return round_up(shape.k, context.kernels(shape.dtype).gemm.k_multiple) * kPanel;
}

Index size_bytes(const Context& context, const WeightShape& shape) {
  if (!is_below(shape.n, kSizeLimit) || !is_below(shape.k, kSizeLimit)) {
    refuse("pack_weight", "weight has shape [", shape.n, ", ", shape.k, "], but both must be below ", kSizeLimit);
  }
  return kHeaderBytes<Header> + shape.panels() * panel_stride(context, shape) * element_bytes(shape.dtype);
}

void pack(const Context& context, const WeightShape& shape, const Matrix& weight, std::byte* out) {
  const Header header = {LayoutId(kMagic, context), static_cast<Index>(shape.dtype), shape.n, shape.k};
  std::memcpy(out, &header, sizeof header);
  pack_panels(context, shape, weight, out + kHeaderBytes<Header>);
}

void pack_panels(const Context& context, const WeightShape& shape, const Matrix& weight, std::byte* panels) {
  if (shape.k == 0) return;
  const Index bytes = element_bytes(shape.dtype);
  const Index workers = workers_for(context, shape.n * shape.k, kPackedElementsPerWorker);
  run_ranged(context, shape.panels(), workers, [&](Index panel, Index) {
    Matrix part = weight;
    part.data += panel * kPanel * weight.row_stride * bytes;
    std::byte* const to = panels + panel * panel_stride(context, shape) * bytes;
    context.kernels(shape.dtype).gemm.pack_b(part, min(kPanel, shape.n - panel * kPanel), shape.k, {to, 0}, {});
  });
}

std::unique_ptr<Weight> open(const Context& context, const char* op, std::span<const std::byte> bytes,
                             Dtype /*dtype*/) {
  const std::optional header = read_header<Header>(bytes, kMagic);
  if (!header) return nullptr;
  if (!is_below(header->dtype, kDtypes) || !is_below(header->n, kSizeLimit) || !is_below(header->k, kSizeLimit)) {
    refuse(op, "weight has a size or a dtype that is out of range");
  }
  const WeightShape shape = {static_cast<Dtype>(header->dtype), header->n, header->k};
  header->id.check(context, op, std::ssize(bytes), size_bytes(context, shape));
  return std::make_unique<PackedWeight>(context, shape, bytes.data() + kHeaderBytes<Header>);
}

Index slice_k(const Context& context, Dtype dtype, Index slice_panels) {
  const Index bytes = share_of(context.caches.l1, context.tuning->packed_slice_l1);
  return max(64, bytes / (slice_panels * kPanel * element_bytes(dtype)));
}

void unpack_rows(const Context& context, const WeightShape& shape, std::span<const Index> rows, std::byte* out,
                 Index scratch_bytes, FunctionRef<const std::byte*(Index, std::byte*)> get_panel) {
  const Index count = std::ssize(rows);
  check_rows(rows, shape.n);
  const auto unpack_column = context.isa->formats.packed->unpack_column[static_cast<int>(shape.dtype)];
  const Index workers = workers_for(context, count * shape.k, kPackedElementsPerWorker);
  std::byte* const scratch = scratch_bytes > 0 ? context.workspace(workers * scratch_bytes) : nullptr;

  // A task has kPanel rows, so that unpacking a whole weight gets each panel only once.
  run_ranged(context, ceil_div(count, kPanel), workers, [&](Index task, Index worker) {
    const std::byte* panel = nullptr;
    for (Index i = task * kPanel; i < min((task + 1) * kPanel, count); ++i) {
      const bool is_same_panel = panel && rows[i] / kPanel == rows[i - 1] / kPanel;
      if (!is_same_panel) panel = get_panel(rows[i] / kPanel, scratch + worker * scratch_bytes);
      unpack_column(panel, rows[i] % kPanel, shape.k, out + i * shape.k * element_bytes(shape.dtype));
    }
  });
}

}  // namespace cpu_ops::packed
