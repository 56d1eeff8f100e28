// Linear layers, and packing their weights.
#include <torch/csrc/stable/library.h>

#include <array>
#include <optional>
#include <vector>

#include "core/linear.h"
#include "torch/argument.h"
#include "torch/runtime.h"

namespace cpu_ops {
namespace {

// All of a call but its weight.
struct Operands {
  Tensor x;
  std::optional<Tensor> bias;
  Index activation;
  bool gated;
  double out_scale;
  std::optional<Tensor> residual;
};

Tensor run_linear(const Context& context, Linear call, Operands operands) {
  constexpr const char* kOp = "linear";
  const auto [dtype, columns, depth] = call.shape;
  const ScalarType type = scalar_type(dtype);

  Argument x(kOp, "x", std::move(operands.x));
  x.with_dtype(type, "weight");
  if (x.dims() == 0 || x.size(-1) != depth) {
    x.refuse(" has shape ", x.shape(), ", but must be [..., ", depth, "] for a weight of [", columns, ", ", depth, "]");
  }
  if (operands.activation < 0 || operands.activation >= kActivations) {
    refuse(kOp, "activation is ", operands.activation, ", but must be from 0 to ", kActivations - 1);
  }
  if (operands.gated && columns % 2 != 0) refuse(kOp, "weight has ", columns, " rows, but gated takes an even number");
  call.activation = static_cast<Activation>(operands.activation);
  call.gated = operands.gated;
  call.out_scale = static_cast<float>(operands.out_scale);

  std::vector<Index> sizes(x.shape().begin(), x.shape().end());
  sizes.back() = call.out_columns();
  call.rows = 1;
  for (Index axis = 0; axis < x.dims() - 1; ++axis) call.rows *= sizes[axis];
  call.x = x.flat_rows();

  std::optional<Argument> bias;
  if (operands.bias) {
    bias.emplace(kOp, "bias", std::move(*operands.bias));
    call.bias = bias->with_dtype(type, "x").with_shape(std::array{columns}, "[N]").dense().bytes();
  }
  std::optional<Argument> residual;
  if (operands.residual) {
    residual.emplace(kOp, "residual", std::move(*operands.residual));
    call.residual = residual->with_dtype(type, "x").with_shape(sizes, "the output's").flat_rows();
  }

  Tensor out = allocate(sizes, type);
  call.out = {static_cast<std::byte*>(out.data_ptr()), call.out_columns()};
  linear(context, call);
  return out;
}

Linear plain_weight(const char* op, Tensor tensor) {
  Argument weight(op, "weight", std::move(tensor));
  weight.with_dims(2, "[N, K]");
  return {.shape = {weight.float_dtype(), weight.size(0), weight.size(1)},
          .plain = {weight.bytes(), weight.stride(0), weight.stride(1)}};
}

PackedWeight packed_weight(const Context& context, const char* op, Tensor tensor) {
  Argument packed(op, "weight", std::move(tensor));
  packed.with_dtype(ScalarType::Byte).with_dims(1, "[bytes]");
  if (!packed.tensor().is_contiguous() || reinterpret_cast<std::uintptr_t>(packed.bytes()) % sizeof(float) != 0) {
    packed.refuse(" is a strided or shifted view, but must be as pack_weight made it");
  }
  return open_packed(context, op, packed.elements<const std::byte>());
}

Tensor linear_op(Tensor x, const Tensor& weight, std::optional<Tensor> bias, Index activation, bool gated,
                 double out_scale, std::optional<Tensor> residual) {
  return run_linear(current_context(), plain_weight("linear", weight),
                    {std::move(x), std::move(bias), activation, gated, out_scale, std::move(residual)});
}

// `columns` repeats the header, for the fake, which cannot read it.
Tensor linear_packed_op(Tensor x, const Tensor& packed, Index columns, std::optional<Tensor> bias, Index activation,
                        bool gated, double out_scale, std::optional<Tensor> residual) {
  const Context context = current_context();
  const PackedWeight weight = packed_weight(context, "linear", packed);
  if (columns != weight.shape.columns)
    refuse("linear", "columns is ", columns, ", but weight has ", weight.shape.columns);
  return run_linear(context, {.shape = weight.shape, .panels = weight.panels},
                    {std::move(x), std::move(bias), activation, gated, out_scale, std::move(residual)});
}

Tensor pack_weight_op(const Tensor& weight) {
  const Context context = current_context();
  const Linear source = plain_weight("pack_weight", weight);
  Tensor packed = allocate_streamed(packed_bytes(context, source.shape));
  pack_weight(context, source.shape, source.plain, static_cast<std::byte*>(packed.data_ptr()));
  return packed;
}

Tensor unpack_rows_op(const Tensor& packed, Tensor indices, Index depth, ScalarType type) {
  constexpr const char* kOp = "unpack";
  const Context context = current_context();
  const PackedWeight weight = packed_weight(context, kOp, packed);
  if (depth != weight.shape.depth || type != scalar_type(weight.shape.dtype)) {
    refuse(kOp, "rows of ", depth, " x ", name_of(type), " were asked for, but weight has ", weight.shape.depth, " x ",
           name_of(scalar_type(weight.shape.dtype)));
  }
  Argument rows(kOp, "rows", std::move(indices));
  rows.with_dims(1, "[count]").as_integers(ScalarType::Long);
  Tensor out = allocate(std::array{rows.size(0), depth}, type);
  unpack_rows(context, weight, rows.elements<const Index>(), static_cast<std::byte*>(out.data_ptr()));
  return out;
}

}  // namespace

// Schemas hold no strings or lists, which Inductor's C++ wrapper could pass only through Python.
STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  m.def(
      "linear(Tensor x, Tensor weight, Tensor? bias=None, int activation=0, bool gated=False, float "
      "out_scale=1.0, "
      "Tensor? residual=None) -> Tensor");
  m.def(
      "_linear_packed(Tensor x, Tensor weight, SymInt columns, Tensor? bias=None, int activation=0, bool "
      "gated=False, "
      "float out_scale=1.0, Tensor? residual=None) -> Tensor");
  m.def("_pack_weight(Tensor weight) -> Tensor");
  m.def("_unpack_rows(Tensor weight, Tensor rows, SymInt depth, ScalarType dtype) -> Tensor");
}

// For every device, so that a tensor on the wrong one is refused by name.
STABLE_TORCH_LIBRARY_IMPL(cpu_ops, CompositeExplicitAutograd, m) {
  m.impl("linear", TORCH_BOX(&linear_op));
  m.impl("_linear_packed", TORCH_BOX(&linear_packed_op));
  m.impl("_pack_weight", TORCH_BOX(&pack_weight_op));
  m.impl("_unpack_rows", TORCH_BOX(&unpack_rows_op));
}

}  // namespace cpu_ops
