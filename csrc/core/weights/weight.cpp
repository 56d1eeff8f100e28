#include "core/weights/weight.h"

#include "core/error.h"

namespace cpu_ops {
namespace {

// The extra cache line keeps the panels of a slice from falling into the same cache sets.
Index scratch_panel_stride(const Blocking& blocking, Index element_bytes) {
  return blocking.slice_k * kPanel + kCacheLine / element_bytes;
}

}  // namespace

WeightTraits Weight::traits(const Context& /*context*/, Index /*m*/) const {
  return {.a_bytes = gemm_.a_bytes, .nr_panels = gemm_.nr_panels};
}

void Weight::pack_a(const TaskState& task, Rows<const std::byte> x, Index k, const Norm& norm) const {
  norm.moments ? gemm_.pack_a_normalized(x, task.m, k, norm, task.a) : gemm_.pack_a(x, task.m, k, task.a);
}

void Weight::unpack_rows(const Context& /*context*/, std::span<const Index> /*rows*/, std::byte* /*out*/) const {
  refuse("unpack", "weight is ", format_name(), ", but must come from pack_weight");
}

Rows<std::byte> Weight::scratch_panels(const TaskState& task) const {
  return {task.scratch, scratch_panel_stride(*task.blocking, bytes_)};
}

Index Weight::scratch_panels_bytes(const Blocking& blocking) const {
  return blocking.slice_panels * scratch_panel_stride(blocking, bytes_) * bytes_;
}

std::unique_ptr<Weight> open_weight(const Context& context, const char* op, std::span<const std::byte> bytes,
                                    Dtype dtype) {
  constexpr OpenWeight* kFormats[] = {
#define CPU_OPS_FORMAT(name) name::open,
#include "formats.inc"
#undef CPU_OPS_FORMAT
  };
  for (OpenWeight* const open : kFormats) {
    if (std::unique_ptr<Weight> weight = open(context, op, bytes, dtype)) return weight;
  }
  refuse(op, "weight has no layout id, but must come from pack_weight");
}

}  // namespace cpu_ops
