#include "core/packed_weight.h"

#include <cstring>
#include <string_view>

#include "core/layout_id.h"
#include "core/tasks.h"

namespace cpu_ops {
namespace {

constexpr std::string_view kMagic = "cpu-ops1";
constexpr Index kElementsPerWorker = 1 << 15;

struct Header {
  LayoutId id;
  Index dtype;
  Index columns;
  Index depth;
};
static_assert(sizeof(Header) == kCacheLine);

Index panel_stride(const Context& context, const WeightShape& shape) {
  return round_up(shape.depth, context.kernels(shape.dtype).linear.depth_multiple) * kPanel;
}

}  // namespace

Index packed_bytes(const Context& context, const WeightShape& shape) {
  const Index elements = ceil_div(shape.columns, kPanel) * panel_stride(context, shape);
  return kCacheLine + elements * context.kernels(shape.dtype).element_bytes;
}

void pack_weight(const Context& context, const WeightShape& shape, const Matrix& weight, std::byte* out) {
  const Header header = {LayoutId(kMagic, context), static_cast<Index>(shape.dtype), shape.columns, shape.depth};
  std::memcpy(out, &header, sizeof header);
  if (shape.depth == 0) return;

  const Kernels& kernels = context.kernels(shape.dtype);
  const Index workers = workers_for(context, shape.columns * shape.depth, kElementsPerWorker);
  run_ranged(context, ceil_div(shape.columns, kPanel), workers, [&](Index panel, Index) {
    Matrix part = weight;
    part.data += panel * kPanel * weight.row_stride * kernels.element_bytes;
    std::byte* const to = out + sizeof header + panel * panel_stride(context, shape) * kernels.element_bytes;
    kernels.linear.pack(part, min(kPanel, shape.columns - panel * kPanel), shape.depth, {to, 0}, {});
  });
}

PackedWeight open_packed(const Context& context, const char* op, std::span<const std::byte> bytes) {
  Header header = {};
  if (bytes.size() >= sizeof header) std::memcpy(&header, bytes.data(), sizeof header);
  // Bounding each size first keeps their product from overflowing.
  const auto fits = [](Index size) { return size >= 0 && size < Index{1} << 30; };
  if (!header.id.is(kMagic) || header.dtype < 0 || header.dtype >= kDtypes || !fits(header.columns) ||
      !fits(header.depth)) {
    refuse(op, "weight has no layout id, but must come from pack_weight");
  }
  const WeightShape shape = {static_cast<Dtype>(header.dtype), header.columns, header.depth};
  header.id.check(context, op, std::ssize(bytes), packed_bytes(context, shape));
  return {shape, {bytes.data() + sizeof header, panel_stride(context, shape)}};
}

void check_rows(const WeightShape& shape, std::span<const Index> rows) {
  for (Index i = 0; i < std::ssize(rows); ++i) {
    if (rows[i] < 0 || rows[i] >= shape.columns) {
      refuse("unpack", "rows[", i, "] is ", rows[i], ", but weight has ", shape.columns, " rows");
    }
  }
}

void unpack_rows(const Context& context, const PackedWeight& weight, std::span<const Index> rows, std::byte* out) {
  check_rows(weight.shape, rows);
  const Kernels& kernels = context.kernels(weight.shape.dtype);
  const Index depth = weight.shape.depth;
  const Index tasks = ceil_div(std::ssize(rows), kPanel);
  run_ranged(context, tasks, workers_for(context, std::ssize(rows) * depth, kElementsPerWorker),
             [&](Index task, Index) {
               for (Index i = task * kPanel; i < min((task + 1) * kPanel, std::ssize(rows)); ++i) {
                 const std::byte* const panel =
                     weight.panels.data + rows[i] / kPanel * weight.panels.stride * kernels.element_bytes;
                 kernels.linear.unpack(panel, rows[i] % kPanel, depth, out + i * depth * kernels.element_bytes);
               }
             });
}

}  // namespace cpu_ops
