// A linear op that runs zentorch's kernels. It is here so that compiled graphs and replays call it as they call ours.
//
// zentorch is reached through torch's dispatcher, so nothing links to it. cpu_ops/_providers/zentorch.py loads it, and
// describes the tensor that holds a weight.
#include <array>
#include <string>

#include "core/parallel/arena.h"
#include "torch/ops/linear_call.h"
#include "torch/support/c_call.h"
#include "torch/support/recording.h"
#include "torch/support/registration.h"
#include "torch/support/runtime.h"

namespace cpu_ops {
namespace {

// zentorch's names for the activations, in the order of enum Activation.
constexpr std::array<const char*, kLinearActivations> kPostOps = {"none", "relu", "silu", "gelu_erf", "gelu_tanh"};

// Calls the `out` form of an op. Each ends with a name for the profiler, and then its result.
template <class... Operands>
void call_zentorch(const std::string& op, const Tensor& out, const Operands&... operands) {
  using torch::stable::detail::from;
  std::array stack = {from(operands)..., from(op), from(out)};
  STABLE_TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(op.c_str(), "out", stack.data(), TORCH_ABI_VERSION));
}

struct Workspace {
  Workspace(Arena& arena, const WeightShape& shape, Index m)
      : partial(arena.take<std::byte>(m * shape.n * element_bytes(shape.dtype))),
        operand(arena.take<std::byte>(m * shape.n * element_bytes(shape.dtype))),
        row(arena.take<float>(shape.n)) {}

  std::byte* partial;  // zentorch's result, where our epilogue follows.
  std::byte* operand;  // What zentorch multiplies its result by.
  float* row;
};

class ZentorchLinear {
 public:
  ZentorchLinear(const Context& context, const LinearCall& call, bool is_prepacked)
      : context_(context),
        weight_(call.arguments.weight),
        up_(call.arguments.up),
        layer_(call.layer),
        buffers_(call.buffers),
        m_(call.m),
        columns_(call.layer.out_columns()),
        is_prepacked_(is_prepacked) {}

  // Picks the op that fuses most of the epilogue. Our own epilogue does the rest.
  void operator()() const {
    Arena arena(context_.workspace(bytes_of<Workspace>(layer_.shape, m_)));
    const auto [partial, operand, row] = Workspace(arena, layer_.shape, m_);

    const Fusion& fusion = layer_.fusion;
    const std::byte* const residual = buffers_.residual.data;
    const bool is_scaled = fusion.out_scale != 1;
    std::byte* const out = buffers_.out.data;
    if (up_) {
      const bool is_last = !is_scaled && !residual;
      unary(*up_, layer_.up.bias, Activation::kNone, operand);
      binary(operand, "mul", is_last ? out : partial);
      if (!is_last) finish(partial, row, /*is_gated=*/false);
    } else if (fusion.gated) {
      unary(weight_, layer_.projection.bias, Activation::kNone, partial);
      finish(partial, row, /*is_gated=*/true);
    } else if (!is_scaled) {
      residual ? binary(residual, "add", out) : unary(weight_, layer_.projection.bias, fusion.activation, out);
    } else if (residual && fusion.activation == Activation::kNone && layer_.shape.dtype == Dtype::kFloat32) {
      std::fill_n(reinterpret_cast<float*>(operand), m_ * columns_, fusion.out_scale);
      call_zentorch("zentorch::zentorch_linear_binary_binary", matrix(out), x(), weight_, matrix(operand),
                    matrix(residual), vector(layer_.projection.bias), is_prepacked_, std::string("mul"),
                    std::string("add"));
    } else {
      unary(weight_, layer_.projection.bias, fusion.activation, partial);
      finish(partial, row, /*is_gated=*/false);
    }
  }

 private:
  // A recorded call may keep no tensor of the activations, whose memory the next layer reuses. So it makes these anew.
  [[nodiscard]] Tensor tensor_at(const std::byte* data, std::span<const Index> sizes,
                                 std::span<const Index> strides) const {
    return torch::stable::from_blob(const_cast<std::byte*>(data), {sizes.data(), sizes.size()},
                                    {strides.data(), strides.size()}, torch::headeronly::DeviceType::CPU,
                                    scalar_type(layer_.shape.dtype));
  }
  [[nodiscard]] Tensor matrix(const std::byte* data, Index width) const {
    return tensor_at(data, std::array{m_, width}, std::array{width, Index{1}});
  }
  [[nodiscard]] Tensor matrix(const std::byte* data) const { return matrix(data, layer_.shape.n); }
  [[nodiscard]] Tensor x() const { return matrix(buffers_.x.data, layer_.shape.k); }
  [[nodiscard]] MaybeTensor vector(const std::byte* data) const {
    return data ? MaybeTensor(tensor_at(data, std::array{layer_.shape.n}, std::array{Index{1}})) : std::nullopt;
  }
  static std::string post_op(Activation activation) { return kPostOps[static_cast<int>(activation)]; }

  // out = activation(x * weight^T + bias)
  void unary(const Tensor& weight, const std::byte* bias, Activation activation, std::byte* out) const {
    call_zentorch("zentorch::zentorch_linear_unary", matrix(out), x(), weight, vector(bias), is_prepacked_,
                  post_op(activation));
  }

  // The same for the layer's own weight and activation, and then "add" or "mul" with `operand`.
  void binary(const std::byte* operand, const std::string& op, std::byte* out) const {
    call_zentorch("zentorch::zentorch_linear_unary_binary", matrix(out), x(), weight_, matrix(operand),
                  vector(layer_.projection.bias), is_prepacked_, post_op(layer_.fusion.activation), op);
  }

  // Applies the scale and the residual to `partial`, [M, N]. If `is_gated`, the activation and the gate come first.
  void finish(const std::byte* partial, float* row, bool is_gated) const {
    const RowwiseKernels& kernels = context_.kernels(layer_.shape.dtype).rowwise;
    const Index bytes = element_bytes(layer_.shape.dtype);
    for (Index r = 0; r < m_; ++r) {
      const Index at = r * columns_ * bytes;
      kernels.widen(partial + r * layer_.shape.n * bytes, layer_.shape.n, row);
      kernels.apply_epilogue({.c = {row, 0},
                              .up = is_gated ? row + columns_ : nullptr,
                              .activation = is_gated ? layer_.fusion.activation : Activation::kNone,
                              .scale = layer_.fusion.out_scale,
                              .residual = {buffers_.residual.data ? buffers_.residual.data + at : nullptr, 0},
                              .out = {buffers_.out.data + at, 0},
                              .m = 1,
                              .n = columns_});
    }
  }

  Context context_;
  Tensor weight_;
  MaybeTensor up_;
  LinearLayer layer_;
  LinearBuffers buffers_;
  Index m_;
  Index columns_;
  bool is_prepacked_;
};

Tensor zentorch_linear(MaybeTensor out, LinearArguments arguments) {
  constexpr const char* kOp = "linear";
  if (arguments.norm || arguments.late_scale || arguments.late_eps) {
    refuse(kOp, "it was given a fused norm or a late scale, which zentorch does not take");
  }
  // Both our checks and zentorch take the first N rows as if they were a plain weight.
  const Index n = std::exchange(arguments.out_features, kNotPacked);
  const bool is_prepacked = arguments.weight.size(0) > n;
  arguments.weight = torch::stable::narrow(arguments.weight, 0, 0, n);
  if (arguments.up) arguments.up = torch::stable::narrow(*arguments.up, 0, 0, n);
  arguments.x = Argument(kOp, "x", arguments.x).dense().tensor();
  if (arguments.residual) arguments.residual = Argument(kOp, "residual", *arguments.residual).dense().tensor();

  const Context context = current_context();
  const LinearCall call(context, std::move(out), std::move(arguments));
  if (call.m > 0)
    run_and_record_with_own_threads("cpu_ops::_zentorch_linear", ZentorchLinear(context, call, is_prepacked));
  return call.result;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  define_with_out<kLinearOp<zentorch_linear>>(m, "_zentorch_linear", kLinearSchema);
}

CPU_OPS_EXPORT(zentorch_linear, "_zentorch_linear", kLinearOp<zentorch_linear>)

}  // namespace cpu_ops
