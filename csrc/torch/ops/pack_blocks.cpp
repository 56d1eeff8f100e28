// Packing and unpacking rows of blocks, such as GGUF's, and quantising float weights.
#include <torch/csrc/stable/library.h>

#include <array>
#include <string>
#include <tuple>
#include <vector>

#include "core/weights/quantized.h"
#include "core/weights/quantized_grids.h"
#include "torch/support/argument.h"
#include "torch/support/runtime.h"

namespace cpu_ops {
namespace {

using quantized::Scheme;

Scheme scheme_of(const char* op, Index n, Index k, const std::string& type_name, bool integer_activations) {
  return {.n = n,
          .k = k,
          .type_index = quantized::find_type(op, type_name),
          .inputs = integer_activations ? quantized::Inputs::kGrouped : quantized::Inputs::kFloat};
}

// The number of weights in a block of a type, and its bytes.
std::vector<Index> gguf_block_op(const std::string& type_name) {
  if (const auto* const grid = quantized::find_grid_type(type_name)) return {quantized::kBlock, grid->block_bytes};
  const quantized::Type& type = quantized::kTypes[quantized::find_type("pack_gguf", type_name)];
  return {type.block_k(), type.block_bytes()};
}

// Returns the blocks of a type that has a grid as those of a flat type, and that type's name.
std::tuple<Tensor, std::string> flatten_gguf_op(Tensor blocks_tensor, Tensor levels_tensor,
                                                const std::string& type_name) {
  constexpr const char* kOp = "pack_gguf";
  const quantized::GridType* const type = quantized::find_grid_type(type_name);
  if (!type) refuse(kOp, "type_name is '", type_name, "', which has no grid");
  Argument blocks(kOp, "blocks", std::move(blocks_tensor));
  const Index count =
      blocks.with_dtype(ScalarType::Byte).with_dims(2, "[N, bytes of a row]").size(1) / type->block_bytes;
  blocks.with_shape(std::array{blocks.size(0), count * type->block_bytes}, "[N, bytes of a row]").dense();
  Argument levels(kOp, "levels", std::move(levels_tensor));
  levels.with_dtype(ScalarType::Byte).with_shape(std::array{type->points, type->point_size}, "[points, size]").dense();
  const std::string flat_name(type->flat_name);
  const std::array shape = {blocks.size(0), count * gguf_block_op(flat_name)[1]};
  Tensor flat = output(kOp, std::nullopt, shape, ScalarType::Byte, {});
  quantized::flatten_blocks(current_context(), *type, levels.bytes(), blocks.elements<const std::byte>(),
                            static_cast<std::byte*>(flat.data_ptr()));
  return {flat, flat_name};
}

Tensor pack_gguf_op(Tensor blocks_tensor, MaybeTensor row_scales_tensor, const std::string& type_name,
                    Index in_features, bool int8_activations) {
  constexpr const char* kOp = "pack_gguf";
  const Context context = current_context();
  Argument blocks(kOp, "blocks", std::move(blocks_tensor));
  blocks.with_dtype(ScalarType::Byte).with_dims(2, "[N, bytes of a row]");
  const Scheme scheme = scheme_of(kOp, blocks.size(0), in_features, type_name, int8_activations);
  const Index bytes = quantized::size_bytes(context, kOp, scheme);
  blocks.with_shape(std::array{scheme.n, scheme.row_bytes()}, "[N, bytes of a row]").dense();
  std::optional<Argument> row_scales = optional_argument(kOp, "row_scales", std::move(row_scales_tensor));
  if (row_scales) {
    if (!scheme.type().has_row_scales()) row_scales->refuse(" is given, but ", type_name, " has none");
    row_scales->with_dtype(ScalarType::Float).with_shape(std::array{scheme.n}, "[N]").dense();
  }
  Tensor packed = allocate_streamed(bytes);
  quantized::pack_blocks(context, scheme, blocks.bytes(),
                         row_scales ? row_scales->elements<const float>().data() : nullptr,
                         static_cast<std::byte*>(packed.data_ptr()));
  return packed;
}

// The inverse of packing. It fills tensors that have the shapes and dtypes which packing takes.
void unpack_gguf_op(Tensor weight, Tensor blocks, MaybeTensor row_scales) {
  constexpr const char* kOp = "unpack";
  const Context context = current_context();
  Argument packed(kOp, "weight", std::move(weight));
  const std::optional scheme = quantized::read_scheme(context, kOp, packed.packed_bytes());
  if (!scheme || !scheme->type().has_blocks()) packed.refuse(" has no layout id, but must come from pack_gguf");
  if (scheme->type().has_row_scales() != row_scales.has_value()) {
    refuse(kOp, "row_scales must be given if weight has them, and only then");
  }
  output(kOp, blocks, std::array{scheme->n, scheme->row_bytes()}, ScalarType::Byte, {&packed});
  if (row_scales) output(kOp, row_scales, std::array{scheme->n}, ScalarType::Float, {&packed});
  quantized::unpack_blocks(context, *scheme, packed.bytes(), static_cast<std::byte*>(blocks.data_ptr()),
                           row_scales ? static_cast<float*>(row_scales->data_ptr()) : nullptr);
}

Tensor quantize_weight_op(Tensor weight_tensor, const std::string& type_name, bool int8_activations) {
  constexpr const char* kOp = "pack_weight";
  const Context context = current_context();
  Argument weight(kOp, "weight", std::move(weight_tensor));
  const WeightShape shape = weight.weight_shape();
  const Scheme scheme = scheme_of(kOp, shape.n, shape.k, type_name, int8_activations);
  Tensor packed = allocate_streamed(quantized::size_bytes(context, kOp, scheme));
  quantized::quantize(context, scheme, shape.dtype, weight.flat_rows(), static_cast<std::byte*>(packed.data_ptr()));
  return packed;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  m.def("_gguf_block(str type_name) -> int[]");
  m.def("_flatten_gguf(Tensor blocks, Tensor levels, str type_name) -> (Tensor, str)");
  m.def(
      "_pack_gguf(Tensor blocks, Tensor? row_scales, str type_name, SymInt in_features, bool int8_activations) -> "
      "Tensor");
  m.def("_unpack_gguf(Tensor weight, Tensor(a!) blocks, Tensor(b!)? row_scales) -> ()");
  m.def("_quantize_weight(Tensor weight, str type_name, bool int8_activations) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(cpu_ops, CompositeExplicitAutograd, m) {
  m.impl("_gguf_block", TORCH_BOX(&gguf_block_op));
  m.impl("_flatten_gguf", TORCH_BOX(&flatten_gguf_op));
  m.impl("_pack_gguf", TORCH_BOX(&pack_gguf_op));
  m.impl("_unpack_gguf", TORCH_BOX(&unpack_gguf_op));
  m.impl("_quantize_weight", TORCH_BOX(&quantize_weight_op));
}

}  // namespace cpu_ops
