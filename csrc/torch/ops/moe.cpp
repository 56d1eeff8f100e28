// The ops for a mixture of experts. core/moe/moe.h, expert_linear.h and router.h say what they compute.
#include "core/moe/moe.h"

#include <array>
#include <vector>

#include "core/moe/expert_linear.h"
#include "core/moe/router.h"
#include "torch/support/c_call.h"
#include "torch/support/recording.h"
#include "torch/support/registration.h"
#include "torch/support/runtime.h"

namespace cpu_ops {
namespace {

constexpr const char* kOp = "moe";

void check_size(const char* op, const char* name, Index size) {
  constexpr Index kMost = 1 << 28;
  if (size < 1 || size > kMost) refuse(op, name, " is ", size, ", but must be from 1 to ", kMost);
}

// Returns top_k.
Index prepare_ids(Argument& ids, Index tokens) {
  const Index top_k = ids.with_dims(2, "[tokens, top_k]").size(1);
  ids.with_shape(std::array{tokens, top_k}, "[tokens, top_k]").as_integers(ScalarType::Int).dense();
  return top_k;
}

// If the tensor is strided, it is replaced by a contiguous copy.
const std::byte* bias_of(const char* op, const char* name, MaybeTensor& bias, Dtype dtype, Index experts, Index n) {
  if (!bias) return nullptr;
  Argument argument(op, name, *bias);
  bias =
      argument.with_dtype(scalar_type(dtype), "x").with_shape(std::array{experts, n}, "[experts, N]").dense().tensor();
  return argument.bytes();
}

Tensor moe_op(MaybeTensor out, Tensor x_tensor, Tensor ids_tensor, Tensor weights_tensor, Tensor gate_up_tensor,
              Tensor down_tensor, MaybeTensor gate_up_bias, MaybeTensor down_bias, Index experts,
              Index intermediate_size, Index activation) {
  const Context context = current_context();
  Argument x(kOp, "x", std::move(x_tensor));
  Argument ids(kOp, "ids", std::move(ids_tensor));
  Argument weights(kOp, "weights", std::move(weights_tensor));
  Argument gate_up_bytes(kOp, "gate_up", std::move(gate_up_tensor));
  Argument down_bytes(kOp, "down", std::move(down_tensor));
  const Dtype dtype = x.with_dims(2, "[tokens, K]").float_dtype();
  const Index tokens = x.size(0);
  const Index hidden_size = x.size(1);
  const Index top_k = prepare_ids(ids, tokens);
  weights.with_shape(std::array{tokens, top_k}, "[tokens, top_k]").as_floats();
  check_size(kOp, "experts", experts);
  check_size(kOp, "intermediate_size", intermediate_size);
  if (activation < 0 || activation >= kActivations) {
    refuse(kOp, "activation is ", activation, ", but must be from 0 to ", kActivations - 1);
  }

  std::unique_ptr gate_up = open_weight(context, kOp, gate_up_bytes.packed_bytes(), dtype);
  std::unique_ptr down = open_weight(context, kOp, down_bytes.packed_bytes(), dtype);
  MoeLayer layer = {
      .dtype = dtype,
      .experts = experts,
      .top_k = top_k,
      .hidden_size = hidden_size,
      .intermediate_size = intermediate_size,
      .gate_up = {gate_up.get()},
      .down = {down.get()},
      .activation = static_cast<Activation>(activation),
  };
  check_weights(context, layer);  // First, since a wrong size or dtype would otherwise be blamed on a bias.
  layer.gate_up.bias = bias_of(kOp, "gate_up_bias", gate_up_bias, dtype, experts, layer.gate_up_rows());
  layer.down.bias = bias_of(kOp, "down_bias", down_bias, dtype, experts, hidden_size);

  MoeBuffers buffers = {.x = x.flat_rows(),
                        .ids = ids.elements<const std::int32_t>().data(),
                        .weights = weights.elements<const float>().data()};
  Tensor result = output(kOp, std::move(out), x.shape(), x.dtype(), {&x, &ids, &weights, &gate_up_bytes, &down_bytes});
  buffers.out = static_cast<std::byte*>(result.data_ptr());

  const MoePlan plan(context, layer, tokens);
  run_and_record("cpu_ops::_moe", [context, plan, buffers, gate_up = std::move(gate_up), down = std::move(down)] {
    plan.run(buffers, context.workspace(plan.workspace_bytes()));
  });
  return result;
}

Tensor expert_linear_op(MaybeTensor out, Tensor x_tensor, Tensor ids_tensor, Tensor weight_tensor, MaybeTensor bias,
                        Index experts, Index n) {
  constexpr const char* kName = "expert_linear";
  const Context context = current_context();
  Argument x(kName, "x", std::move(x_tensor));
  Argument ids(kName, "ids", std::move(ids_tensor));
  Argument packed(kName, "weight", std::move(weight_tensor));
  const Dtype dtype = x.with_dims(2, "[tokens, K]").float_dtype();
  const Index tokens = x.size(0);
  const Index top_k = prepare_ids(ids, tokens);
  check_size(kName, "experts", experts);
  check_size(kName, "n", n);
  std::unique_ptr weight = open_weight(context, kName, packed.packed_bytes(), dtype);
  StackedLayer stack = checked_stack(context, kName, "weight", {weight.get()}, experts, {dtype, n, x.size(1)}, {});
  stack.first_expert.projection.bias = bias_of(kName, "bias", bias, dtype, experts, n);

  ExpertLinearBuffers buffers = {.x = x.flat_rows(), .ids = ids.elements<const std::int32_t>().data()};
  Tensor result = output(kName, std::move(out), std::array{tokens * top_k, n}, x.dtype(), {&x, &ids, &packed});
  buffers.out = static_cast<std::byte*>(result.data_ptr());
  const ExpertLinearPlan plan(context, stack, tokens, top_k);
  run_and_record("cpu_ops::_expert_linear", [context, plan, buffers, weight = std::move(weight)] {
    plan.run(buffers, context.workspace(plan.workspace_bytes()));
  });
  return result;
}

// An op that compiled graphs call has one result. So this is int32 [2, tokens, top_k]: the ids, and the weights' bits.
Tensor route_op(MaybeTensor out, Tensor logits_tensor, MaybeTensor bias_tensor, Index top_k, bool uses_sigmoid,
                Index clusters, Index top_clusters, bool renormalizes, double scale) {
  constexpr const char* kName = "route";
  const Context context = current_context();
  Argument logits(kName, "logits", std::move(logits_tensor));
  const Index tokens = logits.with_dims(2, "[tokens, experts]").size(0);
  std::optional<Argument> bias = optional_argument(kName, "bias", std::move(bias_tensor));
  if (bias) bias->with_shape(std::array{logits.size(1)}, "[experts]").dense();
  const Router router = {
      .dtype = logits.float_dtype(),
      .experts = logits.size(1),
      .top_k = top_k,
      .uses_sigmoid = uses_sigmoid,
      .bias = bias ? bias->bytes() : nullptr,
      .bias_dtype = bias ? bias->float_dtype() : Dtype::kFloat32,
      .clusters = clusters,
      .top_clusters = top_clusters,
      .renormalizes = renormalizes,
      .scale = static_cast<float>(scale),
  };
  check(router);
  const Rows<const std::byte> rows = logits.flat_rows();
  Tensor result =
      output(kName, std::move(out), std::array{Index{2}, tokens, top_k}, ScalarType::Int, {&logits, or_null(bias)});
  run_and_record("cpu_ops::_route",
                 [context, router, rows, tokens, ids = static_cast<std::int32_t*>(result.data_ptr())] {
                   route(context, router, rows, tokens, ids, reinterpret_cast<float*>(ids + tokens * router.top_k));
                 });
  return result;
}

Tensor top_k_op(MaybeTensor out, Tensor scores_tensor, Index k) {
  constexpr const char* kName = "top_k";
  const Context context = current_context();
  Argument scores(kName, "scores", std::move(scores_tensor));
  if (scores.dims() == 0) scores.refuse(" has no axes, but must have shape [..., experts]");
  const Index experts = scores.as_floats().size(-1);
  if (k < 0 || k > experts) refuse(kName, "k is ", k, ", but must be from 0 to the ", experts, " experts");
  std::vector<Index> shape(scores.shape().begin(), scores.shape().end());
  shape.back() = k;
  Tensor result = output(kName, std::move(out), shape, ScalarType::Long, {&scores});
  run_and_record("cpu_ops::_top_k", [context, from = scores.elements<const float>(), experts, k,
                                     to = static_cast<Index*>(result.data_ptr())] {
    top_k(context, from.data(), std::ssize(from) / max(1, experts), experts, k, to);
  });
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  define_with_out<moe_op>(m, "_moe",
                          "Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor down, Tensor? gate_up_bias, "
                          "Tensor? down_bias, SymInt experts, SymInt intermediate_size, SymInt activation");
  define_with_out<expert_linear_op>(m, "_expert_linear",
                                    "Tensor x, Tensor ids, Tensor weight, Tensor? bias, SymInt experts, SymInt n");
  define_with_out<route_op>(m, "_route",
                            "Tensor logits, Tensor? bias, SymInt top_k, bool uses_sigmoid, SymInt clusters, "
                            "SymInt top_clusters, bool renormalizes, float scale");
  define_with_out<top_k_op>(m, "_top_k", "Tensor scores, SymInt k");
}

CPU_OPS_EXPORT(moe, "_moe", moe_op)
CPU_OPS_EXPORT(expert_linear, "_expert_linear", expert_linear_op)
CPU_OPS_EXPORT(route, "_route", route_op)
CPU_OPS_EXPORT(top_k, "_top_k", top_k_op)

}  // namespace cpu_ops
