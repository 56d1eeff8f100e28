// The kernels that follow a GEMM: the epilogue of a linear layer, and the weighted sum of MoE experts. Both compute in
// float32, and round once, when they store.
#pragma once

#include "kernels/rowwise/activation.h"

namespace cpu_ops {
namespace {

// The block is passed by value. With a reference, the compiler would have to assume that each store might change it,
// and load its fields again.
template <class V, class T, Activation kActivation>
void apply_epilogue_with(const EpilogueBlock e) {
  for (Index r = 0; r < e.m; ++r) {
    const float row_scale = e.row_scales ? e.row_scales[r] : 1;
    for (Index n = 0; n < e.n; n += V::kLanes) {
      const Index count = e.n - n;
      const auto biased = [&](const float* c, const std::byte* bias) {
        const auto sum = load_some<V>(c + r * e.c.stride + n, count) * row_scale;
        return bias ? sum + load_some<V>(as<T>(bias) + n, count) : sum;
      };
      auto y = activate<V, kActivation>(biased(e.c.data, e.bias));
      if (e.up) {
        const auto up = biased(e.up, e.up_bias);
        // For the clamped SwiGLU, this factor is 1 + clamp(up, -7, 7).
        y *= kActivation == Activation::kClampedSwiglu ? 1.0F - clamp_for_swiglu<V>(-clamp_for_swiglu<V>(up)) : up;
      }
      y *= e.scale;
      if (e.residual.data) y += load_some<V>(as<T>(e.residual.data) + r * e.residual.stride + n, count);
      store_some<V>(as<T>(e.out.data) + r * e.out.stride + n, y, count);
    }
  }
}

template <class V, class T>
void apply_epilogue(const EpilogueBlock& epilogue) {
  switch (epilogue.activation) {
    case Activation::kNone: return apply_epilogue_with<V, T, Activation::kNone>(epilogue);
    case Activation::kRelu: return apply_epilogue_with<V, T, Activation::kRelu>(epilogue);
    case Activation::kSilu: return apply_epilogue_with<V, T, Activation::kSilu>(epilogue);
    case Activation::kGelu: return apply_epilogue_with<V, T, Activation::kGelu>(epilogue);
    case Activation::kGeluTanh: return apply_epilogue_with<V, T, Activation::kGeluTanh>(epilogue);
    case Activation::kClampedSwiglu: return apply_epilogue_with<V, T, Activation::kClampedSwiglu>(epilogue);
  }
}

template <class V, class T>
void weighted_sum(const std::byte* const* rows, const float* weights, Index count, Index columns, std::byte* out) {
  for (Index n = 0; n < columns; n += V::kLanes) {
    typename V::Floats sum = {};
    for (Index i = 0; i < count; ++i) {
      if (rows[i]) sum = V::fma(V::broadcast(weights[i]), load_some<V>(as<T>(rows[i]) + n, columns - n), sum);
    }
    store_some<V>(as<T>(out) + n, sum, columns - n);
  }
}

}  // namespace
}  // namespace cpu_ops
