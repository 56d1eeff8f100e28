// The linear ops.
#include "core/linear/linear.h"

#include <array>
#include <vector>

#include "core/weights/plain.h"
#include "torch/support/c_call.h"
#include "torch/support/recording.h"
#include "torch/support/registration.h"
#include "torch/support/runtime.h"

namespace cpu_ops {
namespace {

constexpr const char* kOp = "linear";
constexpr Index kNotPacked = -1;

// The arguments of `_linear`, in the order of its schema. The public op `linear` has some of them.
struct LinearArguments {
  Tensor x;
  Tensor weight;                    // Plain [N, K], or packed bytes.
  Index out_features = kNotPacked;  // N of a packed weight. Its header has that too, but the op's fake cannot read it.
  MaybeTensor bias;
  Index activation = 0;
  bool gated = false;
  double out_scale = 1;
  MaybeTensor residual;
  MaybeTensor up;  // If given, the layer is gated, and `weight` is its gate part alone.
  MaybeTensor up_bias;
  MaybeTensor norm;  // If given, the weight of an RMSNorm that x goes through first.
  double norm_eps = 0;

  // If given, these replace out_scale and norm_eps. With dynamic=True, Dynamo turns float arguments into tensors.
  MaybeTensor late_scale;
  MaybeTensor late_eps;

  // Only for graph passes, which cannot read headers: two weights with equal keys can be `weight` and `up`.
  Index fusion_key = 0;
};

constexpr const char* kSchema =
    "Tensor x, Tensor weight, SymInt out_features, Tensor? bias=None, int activation=0, bool gated=False, "
    "float out_scale=1.0, Tensor? residual=None, Tensor? up=None, Tensor? up_bias=None, Tensor? norm=None, "
    "float norm_eps=0.0, Tensor? late_scale=None, Tensor? late_eps=None, int fusion_key=0";

std::unique_ptr<Weight> open_argument(const Context& context, Argument& weight, Index out_features, const Argument& x) {
  if (out_features == kNotPacked) return plain::view(context, weight.weight_shape(), weight.matrix());
  std::unique_ptr<Weight> opened = open_weight(context, kOp, weight.packed_bytes(), x.float_dtype());
  if (out_features != opened->shape().n) {
    weight.refuse(" has ", opened->shape().n, " rows, but out_features is ", out_features);
  }
  return opened;
}

float scalar(const char* name, MaybeTensor tensor, double otherwise) {
  if (!tensor) return static_cast<float>(otherwise);
  skip_recording();  // A replay would not read the number again.
  Argument argument(kOp, name, std::move(*tensor));
  return static_cast<float>(argument.with_dims(0, "[]").with_dtype(ScalarType::Double).elements<const double>()[0]);
}

// The data of an optional vector. If the tensor is strided, it is replaced by a contiguous copy.
const std::byte* vector(const char* name, MaybeTensor& tensor, ScalarType type, Index size, const char* axis) {
  if (!tensor) return nullptr;
  tensor = Argument(kOp, name, *tensor).with_dtype(type, "x").with_shape(std::array{size}, axis).dense().tensor();
  return static_cast<const std::byte*>(tensor->data_ptr());
}

Tensor run_linear(MaybeTensor out, LinearArguments arguments) {
  const Context context = current_context();
  Argument x(kOp, "x", std::move(arguments.x));
  Argument weight_argument(kOp, "weight", std::move(arguments.weight));
  std::optional<Argument> up_argument = optional_argument(kOp, "up", std::move(arguments.up));
  if (up_argument && arguments.out_features == kNotPacked && !up_argument->has_strides_of(weight_argument)) {
    weight_argument.dense();  // Two plain weights can share a GEMM only if they have the same strides.
    up_argument->dense();
  }
  std::unique_ptr weight = open_argument(context, weight_argument, arguments.out_features, x);
  std::unique_ptr up = up_argument ? open_argument(context, *up_argument, arguments.out_features, x) : nullptr;

  const auto [dtype, n, k] = weight->shape();
  const ScalarType type = scalar_type(dtype);
  if (x.with_dtype(type, "weight").dims() == 0 || x.size(-1) != k) {
    x.refuse(" has shape ", x.shape(), ", but must be [..., ", k, "] for a weight of [", n, ", ", k, "]");
  }
  if (arguments.activation < 0 || arguments.activation >= kLinearActivations) {
    refuse(kOp, "activation is ", arguments.activation, ", but must be from 0 to ", kLinearActivations - 1);
  }
  const LinearLayer layer = {
      .shape = weight->shape(),
      .projection = {weight.get(), vector("bias", arguments.bias, type, n, "[N]")},
      .up = {up.get(), up ? vector("up_bias", arguments.up_bias, type, n, "[N]") : nullptr},
      .fusion = {.norm_weight = vector("norm", arguments.norm, type, k, "[K]"),
                 .norm_eps = scalar("late_eps", std::move(arguments.late_eps), arguments.norm_eps),
                 .activation = static_cast<Activation>(arguments.activation),
                 .gated = arguments.gated || up,
                 .out_scale = scalar("late_scale", std::move(arguments.late_scale), arguments.out_scale)},
  };

  std::vector<Index> sizes(x.shape().begin(), x.shape().end());
  sizes.back() = layer.out_columns();
  LinearBuffers buffers = {.x = x.flat_rows()};
  std::optional<Argument> residual = optional_argument(kOp, "residual", std::move(arguments.residual));
  if (residual) buffers.residual = residual->with_dtype(type, "x").with_shape(sizes, "the output's").flat_rows();
  Tensor result =
      output(kOp, std::move(out), sizes, type, {&x, &weight_argument, or_null(up_argument), or_null(residual)});
  buffers.out = {static_cast<std::byte*>(result.data_ptr()), layer.out_columns()};

  const LinearPlan plan(context, layer, layer.out_columns() == 0 ? 0 : result.numel() / layer.out_columns());
  if (context.checks_only) return result;
  auto run = [context, plan, buffers, weight = std::move(weight), up = std::move(up)] {
    plan.run(buffers, context.workspace(plan.workspace_bytes()));
  };
  run_and_record("cpu_ops::_linear", std::move(run), [plan](Index thread) { return plan.first_read(thread); });
  return result;
}

// Torch passes arguments one by one, so this gathers them into the struct.
template <class... Members>
Tensor gather_arguments(MaybeTensor out, Members... members) {
  return run_linear(std::move(out), {std::move(members)...});
}

constexpr auto kLinearOp =
    gather_arguments<Tensor, Tensor, Index, MaybeTensor, Index, bool, double, MaybeTensor, MaybeTensor, MaybeTensor,
                     MaybeTensor, double, MaybeTensor, MaybeTensor, Index>;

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
  define_with_out<kLinearOp>(m, "_linear", kSchema);
}

STABLE_TORCH_LIBRARY_IMPL(cpu_ops, CompositeExplicitAutograd, m) { m.impl("linear", TORCH_BOX(&public_linear_op)); }

CPU_OPS_EXPORT(linear, "_linear", kLinearOp)

}  // namespace cpu_ops
