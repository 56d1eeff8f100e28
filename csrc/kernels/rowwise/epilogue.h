// The store of a linear layer: all that happens between the float32 sums and the one rounding.
#pragma once

#include "contract/rowwise.h"
#include "kernels/simd/math.h"

namespace cpu_ops {
namespace {

// Takes a copy, so that the compiler knows that the stores leave it alone.
template <class V, class T, Activation kActivation>
void finish_with(const EpilogueBlock e) {
  for (Index r = 0; r < e.m; ++r) {
    const float row_scale = e.row_scales ? e.row_scales[r] : 1;
    for (Index n = 0; n < e.n; n += V::kLanes) {
      const Index count = e.n - n;
      const auto biased = [&](const float* sums, const std::byte* bias) {
        const auto sum = load_some<V>(sums + r * e.c.stride + n, count) * row_scale;
        return bias ? sum + load_some<V>(as<T>(bias) + n, count) : sum;
      };
      auto y = activate<V, kActivation>(biased(e.c.data, e.bias));
      if (e.up) {
        const auto up = biased(e.up, e.up_bias);
        y *= kActivation == Activation::kClampedSwiglu ? 1.0F - swiglu_cap<V>(-swiglu_cap<V>(up)) : up;
      }
      y *= e.scale;
      if (e.residual.data) y += load_some<V>(as<T>(e.residual.data) + r * e.residual.stride + n, count);
      store_some<V>(as<T>(e.out.data) + r * e.out.stride + n, y, count);
    }
  }
}

template <class V, class T>
void finish(const EpilogueBlock& epilogue) {
  switch (epilogue.activation) {
    case Activation::kNone: return finish_with<V, T, Activation::kNone>(epilogue);
    case Activation::kRelu: return finish_with<V, T, Activation::kRelu>(epilogue);
    case Activation::kSilu: return finish_with<V, T, Activation::kSilu>(epilogue);
    case Activation::kGelu: return finish_with<V, T, Activation::kGelu>(epilogue);
    case Activation::kGeluTanh: return finish_with<V, T, Activation::kGeluTanh>(epilogue);
    case Activation::kClampedSwiglu: return finish_with<V, T, Activation::kClampedSwiglu>(epilogue);
  }
}

template <class V, class T>
void blend(const std::byte* const* rows, const float* weights, Index count, Index columns, std::byte* out) {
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
