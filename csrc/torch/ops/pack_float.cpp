// Packs a float weight, in the packed format or the compressed one.
#include <torch/csrc/stable/library.h>

#include "core/weights/compressed.h"
#include "core/weights/packed.h"
#include "torch/support/argument.h"
#include "torch/support/pages.h"
#include "torch/support/runtime.h"

namespace cpu_ops {
namespace {

// `compress` applies only to bfloat16, and only if the weight shrinks enough.
Tensor pack_weight_op(Tensor tensor, bool compress) {
  const Context context = current_context();
  Argument weight("pack_weight", "weight", std::move(tensor));
  const WeightShape shape = weight.weight_shape();
  const Index packed_bytes = packed::size_bytes(context, shape);
  if (compress && shape.dtype == Dtype::kBFloat16) {
    const Pages scratch = map_huge_pages(packed_bytes);
    const compressed::Compressor compressor(context, shape, weight.matrix(), scratch.get());
    if (const std::optional bytes = compressor.size_bytes()) {
      Tensor result = allocate_streamed(*bytes);
      compressor.write(static_cast<std::byte*>(result.data_ptr()));
      return result;
    }
  }
  Tensor result = allocate_streamed(packed_bytes);
  packed::pack(context, shape, weight.matrix(), static_cast<std::byte*>(result.data_ptr()));
  return result;
}

// The portable ISA has no byte shuffle, so it decompresses more slowly than memory delivers.
bool compression_pays() {
  const Context context = current_context();
  return context.tuning->compress_bfloat16 && std::string_view(context.isa->name) != "portable";
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  m.def("_pack_weight(Tensor weight, bool compress=False) -> Tensor");
  m.def("_compression_pays() -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(cpu_ops, CompositeExplicitAutograd, m) {
  m.impl("_pack_weight", TORCH_BOX(&pack_weight_op));
  m.impl("_compression_pays", TORCH_BOX(&compression_pays));
}

}  // namespace cpu_ops
