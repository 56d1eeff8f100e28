#include "core/weights/grouped_gemm.h"

namespace cpu_ops::grouped {
namespace {

const GemmKernels& kernels_for(const Context& context, Dtype dtype, Codes codes, bool int8_inputs) {
  const Kernels& kernels = *context.isa->formats.grouped;
  return (int8_inputs ? kernels.int8_inputs : kernels.float_inputs)[static_cast<int>(dtype)][static_cast<int>(codes)];
}

}  // namespace

GemmWeight::GemmWeight(const Context& context, const WeightShape& shape, Codes codes, bool int8_inputs,
                       const Panels& panels)
    : Weight(context, shape),
      codes_(codes),
      panels_(panels),
      kernels_(kernels_for(context, shape.dtype, codes, int8_inputs)) {}

// Packing A costs more than for float weights, so it has to serve more columns.
WeightTraits GemmWeight::traits(const Context& /*context*/, Index /*m*/) const {
  return {
      .a_bytes = kernels_.a_bytes, .nr_panels = kernels_.nr_panels, .k_multiple = kBlock, .prefers_wide_tasks = true};
}

void GemmWeight::choose_slices(const Context& context, Index /*m*/, Blocking& blocking) const {
  const Index bytes = share_of(context.caches.l1, context.tuning->quantized_slice_l1);
  blocking.slice_k = max(kBlock, bytes / (blocking.slice_panels * chunk_bytes(codes_)) * kChunk);
  blocking.in_place = blocking.mc <= context.tuning->grouped_in_place_rows;
}

// Packed A depends on the activations' type, and on the group size and the bias of the codes.
bool GemmWeight::pairs_with(const Weight& other) const {
  const auto* const grouped = dynamic_cast<const GemmWeight*>(&other);
  return grouped && &grouped->kernels_ == &kernels_;
}

void GemmWeight::pack_a(const TaskState& task, Rows<const std::byte> x, Index k, const Scaling& scaling) const {
  kernels_.pack_a({.x = x,
                   .scaling = scaling,
                   .a = task.a.data,
                   .a_chunks = task.blocking->kc / kChunk,
                   .m = task.m,
                   .k = k,
                   .codes = codes_});
}

void GemmWeight::multiply(const TaskState& task, const Slice& slice, Gemm gemm) const {
  Panels b = panels_;
  b.data = panel(slice.panels.begin);
  kernels_.multiply({
      .a = task.a.data,
      .a_chunks = task.blocking->kc / kChunk,
      .a_k = gemm.a_k,
      .b = b,
      .c = gemm.c,
      .m = gemm.m,
      .panels = gemm.panels,
      .k_begin = slice.k.begin,
      .k_end = round_up(slice.k.end, kChunk),
      .accumulate = gemm.accumulate,
      .in_place = task.blocking->in_place,
      .next = gemm.next,
  });
}

}  // namespace cpu_ops::grouped
