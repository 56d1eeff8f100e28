#include "torch/ops/linear_call.h"

#include <array>
#include <vector>

#include "core/weights/plain.h"
#include "torch/support/recording.h"

namespace cpu_ops {
namespace {

constexpr const char* kOp = "linear";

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

}  // namespace

LinearCall::LinearCall(const Context& context, MaybeTensor out, LinearArguments given) : arguments(std::move(given)) {
  Argument x(kOp, "x", std::move(arguments.x));
  Argument weight_argument(kOp, "weight", std::move(arguments.weight));
  std::optional<Argument> up_argument = optional_argument(kOp, "up", std::move(arguments.up));
  if (up_argument && arguments.out_features == kNotPacked && !up_argument->has_strides_of(weight_argument)) {
    weight_argument.dense();  // Two plain weights can share a GEMM only if they have the same strides.
    up_argument->dense();
  }
  weight = open_argument(context, weight_argument, arguments.out_features, x);
  up = up_argument ? open_argument(context, *up_argument, arguments.out_features, x) : nullptr;

  const auto [dtype, n, k] = weight->shape();
  const ScalarType type = scalar_type(dtype);
  if (x.with_dtype(type, "weight").dims() == 0 || x.size(-1) != k) {
    x.refuse(" has shape ", x.shape(), ", but must be [..., ", k, "] for a weight of [", n, ", ", k, "]");
  }
  if (arguments.activation < 0 || arguments.activation >= kLinearActivations) {
    refuse(kOp, "activation is ", arguments.activation, ", but must be from 0 to ", kLinearActivations - 1);
  }
  if (!arguments.norm && (arguments.norm_centers || arguments.norm_bias))
    refuse(kOp, "norm_centers and norm_bias need norm");
  layer = {
      .shape = weight->shape(),
      .projection = {weight.get(), vector("bias", arguments.bias, type, n, "[N]")},
      .up = {up.get(), up ? vector("up_bias", arguments.up_bias, type, n, "[N]") : nullptr},
      .fusion = {.norm = {.weight = vector("norm", arguments.norm, type, k, "[K]"),
                          .eps = scalar("late_eps", std::move(arguments.late_eps), arguments.norm_eps),
                          .centers = arguments.norm_centers,
                          .bias = vector("norm_bias", arguments.norm_bias, type, k, "[K]")},
                 .activation = static_cast<Activation>(arguments.activation),
                 .gated = arguments.gated || up,
                 .out_scale = scalar("late_scale", std::move(arguments.late_scale), arguments.out_scale)},
  };

  std::vector<Index> sizes(x.shape().begin(), x.shape().end());
  sizes.back() = layer.out_columns();
  buffers = {.x = x.flat_rows()};
  std::optional<Argument> residual = optional_argument(kOp, "residual", std::move(arguments.residual));
  if (residual) buffers.residual = residual->with_dtype(type, "x").with_shape(sizes, "the output's").flat_rows();
  result = output(kOp, std::move(out), sizes, type, {&x, &weight_argument, or_null(up_argument), or_null(residual)});
  buffers.out = {static_cast<std::byte*>(result.data_ptr()), layer.out_columns()};
  m = layer.out_columns() == 0 ? 0 : result.numel() / layer.out_columns();

  arguments.x = x.tensor();
  arguments.weight = weight_argument.tensor();
  if (up_argument) arguments.up = up_argument->tensor();
  if (residual) arguments.residual = residual->tensor();
}

}  // namespace cpu_ops
