// The activation functions that an epilogue can apply.
#pragma once

#include "contract/rowwise.h"
#include "kernels/simd/math.h"

namespace cpu_ops {
namespace {

// Returns min(x, 7), the limit of Activation::kClampedSwiglu. It keeps a NaN.
template <class V>
CPU_OPS_INLINE typename V::Floats clamp_for_swiglu(typename V::Floats x) {
  return x > 7.0F ? V::broadcast(7) : x;
}

template <class V, Activation kActivation>
CPU_OPS_INLINE typename V::Floats activate(typename V::Floats x) {
  // The tanh form of GELU is x (1 + tanh(u)) / 2, with u = sqrt(2 / pi) (x + 0.044715 x^3). That is x sigmoid(2 u).
  constexpr float kLinear = 2 * 0.797884561F;
  constexpr float kCubic = kLinear * 0.044715F;
  switch (kActivation) {
    case Activation::kNone: return x;
    case Activation::kRelu: return x < 0.0F ? typename V::Floats{} : x;
    case Activation::kSilu: return x * sigmoid<V>(x);
    case Activation::kGelu: return x * normal_cdf<V>(x);
    case Activation::kGeluTanh: return x * sigmoid<V>(x * (kLinear + kCubic * x * x));
    case Activation::kClampedSwiglu: return clamp_for_swiglu<V>(x) * sigmoid<V>(1.702F * clamp_for_swiglu<V>(x));
    case Activation::kSquaredRelu: return x < 0.0F ? typename V::Floats{} : x * x;
  }
  __builtin_unreachable();
}

}  // namespace
}  // namespace cpu_ops
