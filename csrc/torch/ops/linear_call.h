// The arguments of a linear op, and their checks. Our own op and zentorch's share them.
#pragma once

#include "core/linear/layer.h"
#include "torch/support/argument.h"

namespace cpu_ops {

inline constexpr Index kNotPacked = -1;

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

  bool norm_centers = false;  // It makes the norm a LayerNorm.
  MaybeTensor norm_bias;

  // Only for graph passes, which cannot read headers: two weights with equal keys can be `weight` and `up`.
  Index fusion_key = 0;
};

inline constexpr const char* kLinearSchema =
    "Tensor x, Tensor weight, SymInt out_features, Tensor? bias=None, int activation=0, bool gated=False, "
    "float out_scale=1.0, Tensor? residual=None, Tensor? up=None, Tensor? up_bias=None, Tensor? norm=None, "
    "float norm_eps=0.0, Tensor? late_scale=None, Tensor? late_eps=None, bool norm_centers=False, Tensor? "
    "norm_bias=None, "
    "int fusion_key=0";

// Torch passes arguments one by one, so this gathers them into the struct.
template <auto kRun, class... Members>
Tensor gather_arguments(MaybeTensor out, Members... members) {
  return kRun(std::move(out), {std::move(members)...});
}

template <auto kRun>
inline constexpr auto kLinearOp =
    gather_arguments<kRun, Tensor, Tensor, Index, MaybeTensor, Index, bool, double, MaybeTensor, MaybeTensor,
                     MaybeTensor, MaybeTensor, double, MaybeTensor, MaybeTensor, bool, MaybeTensor, Index>;

// A call whose arguments have been checked. `layer` and `buffers` point into its other members.
struct LinearCall {
  LinearCall(const Context& context, MaybeTensor out, LinearArguments given);

  LinearArguments arguments;  // Each is replaced by any copy that had to be made of it.
  std::unique_ptr<Weight> weight;
  std::unique_ptr<Weight> up;
  LinearLayer layer;
  LinearBuffers buffers;
  Tensor result;
  Index m = 0;
};

}  // namespace cpu_ops
