// Linear layers, and packing their weights.
#include <array>
#include <vector>

#include "core/linear.h"
#include "torch/ops.h"
#include "torch/pages.h"
#include "torch/runtime.h"

namespace cpu_ops {
namespace {

WeightShape plain_shape(Argument& weight) {
  weight.with_dims(2, "[N, K]");
  return {weight.float_dtype(), weight.size(0), weight.size(1)};
}

Matrix plain_matrix(const Argument& weight) { return {weight.bytes(), weight.stride(0), weight.stride(1)}; }

constexpr const char* kOp = "linear";
constexpr Index kPlain = -1;  // For `columns`, which otherwise repeats the header for the fake, which cannot read it.

std::pair<WeightShape, Weight> open_weight(const Context& context, Argument& weight, Index columns, const Argument& x) {
  if (columns == kPlain) return {plain_shape(weight), {.plain = plain_matrix(weight)}};
  const auto opened = open_any_packed(context, kOp, weight.packed_bytes(), x.float_dtype());
  if (columns != opened.first.columns) weight.refuse(" has ", opened.first.columns, " rows, but out_features is ", columns);
  return opened;
}

// What decides the kernels, and how they stage x.
auto kind_of(const Weight& weight) {
  const Scheme scheme = weight.quantized ? weight.quantized->scheme : Scheme{};
  return std::tuple(weight.quantized.has_value(), scheme.code, scheme.inputs, scheme.input_scale,
                    scheme.input_zero_point);
}

// The weights of a call. The tensors may be replaced by copies, which the caller keeps alive.
Linear open_weights(const Context& context, Tensor& weight_tensor, MaybeTensor& up_tensor, Index columns,
                    const Argument& x) {
  Linear call;
  Argument weight(kOp, "weight", weight_tensor);
  std::tie(call.shape, call.weight) = open_weight(context, weight, columns, x);
  if (!up_tensor) return call;

  Argument up(kOp, "up", *up_tensor);
  const auto [up_shape, up_weight] = open_weight(context, up, columns, x);
  if (up_shape != call.shape) up.refuse(" must have the shape and dtype of weight");
  if (kind_of(up_weight) != kind_of(call.weight)) up.refuse(" must be quantised as weight is");
  call.up = up_weight;
  if (columns == kPlain && (weight.stride(0) != up.stride(0) || weight.stride(1) != up.stride(1))) {
    weight_tensor = weight.dense().tensor();
    up_tensor = up.dense().tensor();
    call.weight.plain = plain_matrix(weight);
    call.up->plain = plain_matrix(up);
  }
  return call;
}

float number(const char* name, MaybeTensor late, double otherwise) {
  if (!late) return static_cast<float>(otherwise);
  Argument tensor(kOp, name, std::move(*late));
  return static_cast<float>(tensor.with_dims(0, "[]").with_dtype(ScalarType::Double).elements<const double>()[0]);
}

Tensor public_linear_op(Tensor x, Tensor weight, MaybeTensor bias, Index activation, bool gated, double out_scale,
                        MaybeTensor residual) {
  return linear_op({}, std::move(x), std::move(weight), kPlain, std::move(bias), activation, gated, out_scale,
                   std::move(residual), {}, {}, {}, 0, {}, {}, 0);
}

// A weight that does not shrink stays as it is, and so does one of another dtype.
Tensor pack_weight_op(Tensor tensor, bool compress) {
  const Context context = current_context();
  Argument weight("pack_weight", "weight", std::move(tensor));
  const WeightShape shape = plain_shape(weight);
  const Index bytes = packed_bytes(context, shape);
  if (compress && shape.dtype == Dtype::kBFloat16) {
    const Pages panels = map_huge_pages(bytes);
    pack_weight(context, shape, plain_matrix(weight), panels.get());
    const Compressor compressor(context, open_packed(context, "pack_weight", {panels.get(), panels.get() + bytes}));
    if (const std::optional fewer = compressor.bytes()) {
      Tensor compressed = allocate_streamed(*fewer);
      compressor.write(static_cast<std::byte*>(compressed.data_ptr()));
      return compressed;
    }
  }
  Tensor packed = allocate_streamed(bytes);
  pack_weight(context, shape, plain_matrix(weight), static_cast<std::byte*>(packed.data_ptr()));
  return packed;
}

}  // namespace

Tensor linear_op(MaybeTensor out, Tensor x_tensor, Tensor weight, Index packed_columns, MaybeTensor bias,
                 Index activation, bool gated, double out_scale, MaybeTensor residual_tensor, MaybeTensor up,
                 MaybeTensor up_bias, MaybeTensor norm, double norm_eps, MaybeTensor late_scale, MaybeTensor late_eps,
                 Index /*kind*/) {
  const Context context = current_context();
  Argument x(kOp, "x", std::move(x_tensor));
  Linear call = open_weights(context, weight, up, packed_columns, x);
  const Index columns = call.shape.columns;
  const Index depth = call.shape.depth;
  const ScalarType type = scalar_type(call.shape.dtype);

  x.with_dtype(type, "weight");
  if (x.dims() == 0 || x.size(-1) != depth) {
    x.refuse(" has shape ", x.shape(), ", but must be [..., ", depth, "] for a weight of [", columns, ", ", depth, "]");
  }
  if (activation < 0 || activation >= kActivations) {
    refuse(kOp, "activation is ", activation, ", but must be from 0 to ", kActivations - 1);
  }
  if (gated && !up && columns % 2 != 0) refuse(kOp, "weight has ", columns, " rows, but gated takes an even number");
  call.activation = static_cast<Activation>(activation);
  call.gated = gated || up;
  call.out_scale = number("late_scale", std::move(late_scale), out_scale);

  std::vector<Index> sizes(x.shape().begin(), x.shape().end());
  sizes.back() = call.out_columns();
  call.rows = 1;
  for (Index axis = 0; axis < x.dims() - 1; ++axis) call.rows *= sizes[axis];
  call.x = x.flat_rows();

  const auto vector = [&](const char* name, MaybeTensor& tensor, Index size, const char* axis) -> const std::byte* {
    if (!tensor) return nullptr;
    tensor = Argument(kOp, name, *tensor).with_dtype(type, "x").with_shape(std::array{size}, axis).dense().tensor();
    return static_cast<const std::byte*>(tensor->data_ptr());
  };
  call.norm = {vector("norm", norm, depth, "[K]"), number("late_eps", std::move(late_eps), norm_eps)};
  call.weight.bias = vector("bias", bias, columns, "[N]");
  if (call.up) call.up->bias = vector("up_bias", up_bias, columns, "[N]");
  std::optional<Argument> residual;
  if (residual_tensor) {
    residual.emplace(kOp, "residual", std::move(*residual_tensor));
    call.residual = residual->with_dtype(type, "x").with_shape(sizes, "the output's").flat_rows();
  }

  Tensor result = output(kOp, std::move(out), sizes, type);
  call.out = {static_cast<std::byte*>(result.data_ptr()), call.out_columns()};
  linear(context, call);
  return result;
}

Tensor unpack_rows_op(MaybeTensor out, Tensor tensor, Tensor indices, Index depth, ScalarType type) {
  constexpr const char* kUnpack = "unpack";
  const Context context = current_context();
  Argument packed(kUnpack, "weight", std::move(tensor));
  const auto [shape, weight] = open_any_packed(context, kUnpack, packed.packed_bytes(), Dtype::kFloat32);
  if (weight.quantized) packed.refuse(" is quantised, but must come from pack_weight");
  if (depth != shape.depth || type != scalar_type(shape.dtype)) {
    refuse(kUnpack, "rows of ", depth, " x ", name_of(type), " were asked for, but weight has ", shape.depth, " x ",
           name_of(scalar_type(shape.dtype)));
  }
  Argument rows(kUnpack, "rows", std::move(indices));
  rows.with_dims(1, "[count]").as_integers(ScalarType::Long);
  Tensor result = output(kUnpack, std::move(out), std::array{rows.size(0), depth}, type);
  auto* const to = static_cast<std::byte*>(result.data_ptr());
  weight.compressed ? unpack_rows(context, *weight.compressed, rows.elements<const Index>(), to)
                    : unpack_rows(context, {shape, weight.panels}, rows.elements<const Index>(), to);
  return result;
}

// Schemas hold no strings or lists, which Inductor's C++ wrapper could pass only through Python.
STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  m.def(
      "linear(Tensor x, Tensor weight, Tensor? bias=None, int activation=0, bool gated=False, float out_scale=1.0, "
      "Tensor? residual=None) -> Tensor");
  m.def("_pack_weight(Tensor weight, bool compress=False) -> Tensor");
  define_with_out<linear_op>(
      m, "_linear",
      "Tensor x, Tensor weight, SymInt out_features, Tensor? bias=None, int activation=0, bool gated=False, "
      "float out_scale=1.0, Tensor? residual=None, Tensor? up=None, Tensor? up_bias=None, Tensor? norm=None, "
      "float norm_eps=0.0, Tensor? late_scale=None, Tensor? late_eps=None, int fusion_key=0");
  define_with_out<unpack_rows_op>(m, "_unpack_rows", "Tensor weight, Tensor rows, SymInt in_features, ScalarType dtype");
}

// For every device, so that a tensor on the wrong one is refused by name.
STABLE_TORCH_LIBRARY_IMPL(cpu_ops, CompositeExplicitAutograd, m) {
  m.impl("linear", TORCH_BOX(&public_linear_op));
  m.impl("_pack_weight", TORCH_BOX(&pack_weight_op));
}

}  // namespace cpu_ops
