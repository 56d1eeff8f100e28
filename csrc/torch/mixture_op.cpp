// A mixture of experts.
#include <array>

#include "core/mixture.h"
#include "torch/ops.h"
#include "torch/runtime.h"

namespace cpu_ops {
namespace {

constexpr const char* kOp = "moe";

// `bias` may be replaced by a copy, which the caller keeps alive.
Experts open_experts(const Context& context, Argument& packed, const char* bias_name, MaybeTensor& bias, Index experts,
                     const WeightShape& shape) {
  auto [stacked, weight] = open_any_packed(context, kOp, packed.packed_bytes(), shape.dtype);
  if (stacked != WeightShape{shape.dtype, experts * round_up(shape.columns, kPanel), shape.depth}) {
    packed.refuse(" holds [", stacked.columns, ", ", stacked.depth, "] of ", name_of(scalar_type(stacked.dtype)),
                  ", but must hold ", experts, " experts of [", shape.columns, ", ", shape.depth,
                  "] in the dtype of x");
  }
  if (weight.compressed && ceil_div(shape.columns, kPanel) % kBandPanels != 0) {
    packed.refuse(" is compressed, so its experts must have a multiple of ", kBandPanels * kPanel, " rows");
  }
  if (bias) {
    Argument argument(kOp, bias_name, *bias);
    argument.with_dtype(scalar_type(shape.dtype), "x").with_shape(std::array{experts, shape.columns}, "[experts, N]");
    bias = argument.dense().tensor();
    weight.bias = argument.bytes();
  }
  return {shape, weight};
}

Tensor mixture_op(Tensor x_tensor, Tensor ids_tensor, Tensor weights_tensor, Tensor gate_up_tensor, Tensor down_tensor,
                  MaybeTensor gate_up_bias, MaybeTensor down_bias, Index experts, Index inner, Index activation) {
  const Context context = current_context();
  Argument x(kOp, "x", std::move(x_tensor));
  Argument ids(kOp, "ids", std::move(ids_tensor));
  Argument weights(kOp, "weights", std::move(weights_tensor));
  Argument gate_up(kOp, "gate_up", std::move(gate_up_tensor));
  Argument down(kOp, "down", std::move(down_tensor));
  const Dtype dtype = x.with_dims(2, "[tokens, K]").float_dtype();
  const std::array choices = {x.size(0), ids.with_dims(2, "[tokens, choices]").size(1)};
  ids.with_shape(choices, "[tokens, choices]").as_integers(ScalarType::Int).dense();
  weights.with_shape(choices, "[tokens, choices]").as_floats();
  constexpr Index kMost = 1 << 28;
  if (experts < 1 || experts > kMost) refuse(kOp, "experts is ", experts, ", but must be from 1 to ", kMost);
  if (inner < 1 || inner > kMost) refuse(kOp, "inner is ", inner, ", but must be from 1 to ", kMost);
  if (activation < 0 || activation > kActivations) {
    refuse(kOp, "activation is ", activation, ", but must be from 0 to ", kActivations);
  }

  const Index width = x.size(1);
  Mixture call = {
      .experts = experts,
      .tokens = choices[0],
      .choices = choices[1],
      .x = x.flat_rows(),
      .ids = ids.elements<const std::int32_t>().data(),
      .weights = weights.elements<const float>().data(),
      .gate_up = open_experts(context, gate_up, "gate_up_bias", gate_up_bias, experts, {dtype, 2 * inner, width}),
      .down = open_experts(context, down, "down_bias", down_bias, experts, {dtype, width, inner}),
      .activation = static_cast<Activation>(activation),
  };
  Tensor result = allocate(std::array{call.tokens, width}, scalar_type(dtype));
  const Tensor scratch = allocate(std::array{mixture_scratch_bytes(context, call)}, ScalarType::Byte);
  call.out = static_cast<std::byte*>(result.data_ptr());
  mixture(context, call, static_cast<std::byte*>(scratch.data_ptr()));
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  m.def(
      "_moe(Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor down, Tensor? gate_up_bias, "
      "Tensor? down_bias, SymInt experts, SymInt inner, SymInt activation) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(cpu_ops, CompositeExplicitAutograd, m) { m.impl("_moe", TORCH_BOX(&mixture_op)); }

}  // namespace cpu_ops
