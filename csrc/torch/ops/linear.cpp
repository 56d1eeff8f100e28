// The linear ops, and LayerNorm by itself.
#include "core/linear/linear.h"

#include <array>

#include "torch/ops/linear_call.h"
#include "torch/support/c_call.h"
#include "torch/support/recording.h"
#include "torch/support/registration.h"
#include "torch/support/runtime.h"

namespace cpu_ops {
namespace {

Tensor run_linear(MaybeTensor out, LinearArguments arguments) {
  const Context context = current_context();
  LinearCall call(context, std::move(out), std::move(arguments));
  const LinearPlan plan(context, call.layer, call.m);
  if (context.checks_only) return call.result;
  auto run = [context, plan, buffers = call.buffers, weight = std::move(call.weight), up = std::move(call.up)] {
    plan.run(buffers, context.workspace(plan.workspace_bytes()));
  };
  run_and_record("cpu_ops::_linear", std::move(run), [plan](Index thread) { return plan.first_read(thread); });
  return call.result;
}

Tensor layer_norm_op(MaybeTensor given, Tensor x_tensor, Tensor weight_tensor, MaybeTensor bias_tensor, double eps) {
  constexpr const char* kOp = "layer_norm";
  Argument x(kOp, "x", std::move(x_tensor));
  Argument weight(kOp, "weight", std::move(weight_tensor));
  std::optional<Argument> bias = optional_argument(kOp, "bias", std::move(bias_tensor));
  const Dtype dtype = x.float_dtype();
  if (x.dims() == 0) x.refuse(" has shape [], but must be [..., K]");
  const Index k = x.size(-1);
  const auto vector = [&](Argument& of) {
    return of.with_dtype(x.dtype(), "x").with_shape(std::array{k}, "[K]").dense().bytes();
  };
  const NormLayer layer = {vector(weight), static_cast<float>(eps), true, bias ? vector(*bias) : nullptr};
  const Rows<const std::byte> rows = x.flat_rows();
  Tensor out = output(kOp, std::move(given), x.shape(), x.dtype(), {&x, &weight, or_null(bias)});
  run_and_record("cpu_ops::_layer_norm", [=, context = current_context(), m = k == 0 ? 0 : out.numel() / k,
                                          to = Rows<std::byte>{static_cast<std::byte*>(out.data_ptr()), k}] {
    normalize(context, layer, dtype, m, k, rows, to);
  });
  return out;
}

Tensor public_linear_op(Tensor x, Tensor weight, MaybeTensor bias, Index activation, bool gated, double out_scale,
                        MaybeTensor residual) {
  return run_linear(std::nullopt, {.x = std::move(x),
                                   .weight = std::move(weight),
                                   .bias = std::move(bias),
                                   .activation = activation,
                                   .gated = gated,
                                   .out_scale = out_scale,
                                   .residual = std::move(residual)});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  m.def(
      "linear(Tensor x, Tensor weight, Tensor? bias=None, int activation=0, bool gated=False, float out_scale=1.0, "
      "Tensor? residual=None) -> Tensor");
  define_with_out<kLinearOp<run_linear>>(m, "_linear", kLinearSchema);
  define_with_out<layer_norm_op>(m, "_layer_norm", "Tensor x, Tensor weight, Tensor? bias, float eps");
}

STABLE_TORCH_LIBRARY_IMPL(cpu_ops, CompositeExplicitAutograd, m) { m.impl("linear", TORCH_BOX(&public_linear_op)); }

CPU_OPS_EXPORT(linear, "_linear", kLinearOp<run_linear>)
CPU_OPS_EXPORT(layer_norm, "_layer_norm", layer_norm_op)

}  // namespace cpu_ops
