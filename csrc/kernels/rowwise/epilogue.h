// The kernels that follow a GEMM: the epilogue of a linear layer, and the weighted sum of MoE experts. Both compute in
// float32, and round once, when they store.
#pragma once

#include "kernels/rowwise/activation.h"

namespace cpu_ops {
namespace {

// The epilogue of kVectors vectors of row `r`, from column `n` on. Each has `count` columns, which is less than kLanes
// only in the last vector of a row.
template <class V, class T, Activation kActivation, int kVectors>
CPU_OPS_INLINE void apply_epilogue_to(const EpilogueBlock& e, Index r, Index n, Index count, float row_scale) {
  using Floats = typename V::Floats;
  const auto for_each = [](auto use) CPU_OPS_INLINE_LAMBDA {
    CPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) use(v);
  };
  const auto load = [&](const auto* row, int v)
                        CPU_OPS_INLINE_LAMBDA { return load_some<V>(row + n + v * V::kLanes, count); };
  const auto load_biased = [&](const float* c, const std::byte* bias, Floats(&to)[kVectors]) CPU_OPS_INLINE_LAMBDA {
    for_each([&](int v) CPU_OPS_INLINE_LAMBDA { to[v] = load(c + r * e.c.stride, v) * row_scale; });
    if (bias) for_each([&](int v) CPU_OPS_INLINE_LAMBDA { to[v] += load(as<T>(bias), v); });
  };

  Floats y[kVectors];
  load_biased(e.c.data, e.bias, y);
  for_each([&](int v) CPU_OPS_INLINE_LAMBDA { y[v] = activate<V, kActivation>(y[v]); });
  if (e.up) {
    Floats up[kVectors];
    load_biased(e.up, e.up_bias, up);
    for_each([&](int v) CPU_OPS_INLINE_LAMBDA {
      // For the clamped SwiGLU, this factor is 1 + clamp(up, -7, 7).
      y[v] *=
          kActivation == Activation::kClampedSwiglu ? 1.0F - clamp_for_swiglu<V>(-clamp_for_swiglu<V>(up[v])) : up[v];
    });
  }
  for_each([&](int v) CPU_OPS_INLINE_LAMBDA { y[v] *= e.scale; });
  if (e.residual.data) {
    for_each([&](int v) CPU_OPS_INLINE_LAMBDA { y[v] += load(as<T>(e.residual.data) + r * e.residual.stride, v); });
  }
  for_each([&](int v) CPU_OPS_INLINE_LAMBDA {
    store_some<V>(as<T>(e.out.data) + r * e.out.stride + n + v * V::kLanes, y[v], count);
  });
}

// The block is passed by value. With a reference, the compiler would have to assume that each store might change it,
// and load its fields again.
template <class V, class T, Activation kActivation>
void apply_epilogue_with(const EpilogueBlock e) {
  constexpr Index kRowsAhead = 4;
  for (Index r = 0; r < e.m; ++r) {
    const float row_scale = e.row_scales ? e.row_scales[r] : 1;
    Index n = 0;
    // A panel at a time, so that its vectors share the tests for which operands there are.
    for (; n + kPanel <= e.n; n += kPanel) {
      // A block's rows are too short for the CPU to learn that the next one follows.
      if (const Index ahead = r + kRowsAhead; ahead < e.m) {
        __builtin_prefetch(as<T>(e.out.data) + ahead * e.out.stride + n, 1);
        if (e.residual.data) __builtin_prefetch(as<T>(e.residual.data) + ahead * e.residual.stride + n);
      }
      apply_epilogue_to<V, T, kActivation, kPanel / V::kLanes>(e, r, n, V::kLanes, row_scale);
    }
    CPU_OPS_ROLLED
    for (; n < e.n; n += V::kLanes) apply_epilogue_to<V, T, kActivation, 1>(e, r, n, e.n - n, row_scale);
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
    case Activation::kSquaredRelu: return apply_epilogue_with<V, T, Activation::kSquaredRelu>(epilogue);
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
