// Packing and unpacking quantised weights that are plain arrays of codes and scales.
#include <torch/csrc/stable/library.h>

#include <array>
#include <cmath>

#include "core/weights/quantized.h"
#include "torch/support/argument.h"
#include "torch/support/runtime.h"

namespace cpu_ops {
namespace {

using quantized::Inputs;
using quantized::Scheme;

// `scales` and `zero_points` are [N, groups], where a group is `group` values of K.
Tensor pack_quantized_op(Tensor values_tensor, Tensor scales_tensor, MaybeTensor zero_points, Index bits, Index group,
                         Index activations, std::optional<double> input_scale, Index input_zero_point) {
  constexpr const char* kOp = "pack_quantized";
  const Context context = current_context();
  Argument values(kOp, "values", std::move(values_tensor));
  Argument scales(kOp, "scales", std::move(scales_tensor));
  const bool is_float = values.with_dims(2, "[N, K]").dtype() == ScalarType::Float8_e4m3fn;
  if (!is_float && values.dtype() != ScalarType::Char) {
    values.refuse(" is ", name_of(values.dtype()), ", but must be int8 or float8_e4m3fn");
  }
  if (bits != 8 && (is_float || bits != 4)) refuse(kOp, "bits is ", bits, ", but must be ", is_float ? "8" : "4 or 8");
  if (group < 1) refuse(kOp, "block is ", group, " deep, but must be at least 1");
  if (activations < 0 || activations > 3) refuse(kOp, "activations is ", activations, ", but must be from 0 to 3");
  const auto inputs = static_cast<Inputs>(activations);
  const auto fixed_scale = static_cast<float>(input_scale.value_or(0));
  if (input_scale && inputs == Inputs::kGrouped) {
    refuse(kOp, "input_scale is given, but int8_grouped activations find their own scales");
  }
  if (input_scale && (inputs == Inputs::kFloat || !std::isnormal(fixed_scale) || fixed_scale < 0)) {
    refuse(kOp, "input_scale is ", fixed_scale, ", but must be positive, and takes int8 activations");
  }
  const bool has_fixed_zero = input_scale && inputs == Inputs::kInt8Asymmetric;
  if (has_fixed_zero ? input_zero_point < -128 || input_zero_point > 127 : input_zero_point != 0) {
    refuse(kOp, "input_zero_point is ", input_zero_point,
           ", but must be from -128 to 127, and takes an input_scale and int8_asymmetric activations");
  }

  const Scheme scheme = {
      .n = values.size(0),
      .k = values.size(1),
      .type_index = is_float ? quantized::kFloat8 : (bits == 8 ? quantized::kInt8 : quantized::kInt4),
      .group_size = min(group, max(1, values.size(1))),
      .inputs = inputs,
      .scale_dtype = scales.float_dtype(),
      .has_zero_points = zero_points.has_value(),
      .input_zero_point = static_cast<std::int8_t>(input_zero_point),
      .input_scale = fixed_scale,
  };
  const std::array shape = {scheme.n, scheme.groups()};
  quantized::Arrays<const std::byte> arrays = {values.dense().bytes(),
                                               scales.with_shape(shape, "[N, groups]").dense().bytes()};
  std::optional<Argument> zeros;
  if (zero_points) {
    zeros.emplace(kOp, "zero_points", std::move(*zero_points));
    arrays.zero_points = zeros->with_dtype(ScalarType::Char).with_shape(shape, "[N, groups]").dense().bytes();
  }
  Tensor packed = allocate_streamed(quantized::size_bytes(context, kOp, scheme));
  quantized::pack_arrays(context, scheme, arrays, static_cast<std::byte*>(packed.data_ptr()));
  return packed;
}

// The inverse of packing. It fills tensors that have the shapes and dtypes which packing was given.
void unpack_quantized_op(Tensor weight, Tensor values, Tensor scales, MaybeTensor zero_points) {
  constexpr const char* kOp = "unpack";
  const Context context = current_context();
  Argument packed(kOp, "weight", std::move(weight));
  const std::optional opened = quantized::read_scheme(context, kOp, packed.packed_bytes());
  if (!opened || opened->type().has_blocks()) packed.refuse(" has no layout id, but must come from pack_quantized");
  const Scheme& scheme = *opened;
  if ((scheme.has_zero_points != 0) != zero_points.has_value())
    refuse(kOp, "zero_points must be given if weight has them, and only then");

  const auto fill = [&](Tensor& tensor, Index width, ScalarType type) {
    return static_cast<std::byte*>(output(kOp, tensor, std::array{scheme.n, width}, type, {&packed}).data_ptr());
  };
  quantized::unpack_arrays(
      context, scheme, packed.bytes(),
      {fill(values, scheme.k, scheme.type_index == quantized::kFloat8 ? ScalarType::Float8_e4m3fn : ScalarType::Char),
       fill(scales, scheme.groups(), scalar_type(scheme.scale_dtype)),
       zero_points ? fill(*zero_points, scheme.groups(), ScalarType::Char) : nullptr});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  m.def(
      "_pack_quantized(Tensor values, Tensor scales, Tensor? zero_points, int bits, SymInt group, int activations, "
      "float? input_scale, int input_zero_point) -> Tensor");
  m.def("_unpack_quantized(Tensor weight, Tensor(a!) values, Tensor(b!) scales, Tensor(c!)? zero_points) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(cpu_ops, CompositeExplicitAutograd, m) {
  m.impl("_pack_quantized", TORCH_BOX(&pack_quantized_op));
  m.impl("_unpack_quantized", TORCH_BOX(&unpack_quantized_op));
}

}  // namespace cpu_ops
