// Transcendental functions on vectors. The result in a lane depends on that lane alone, and NaN gives NaN.
#pragma once

#include "kernels/simd/vector.h"

namespace cpu_ops {
namespace {

// Evaluates a polynomial by Horner's rule. The coefficient of the highest power comes first.
template <class V, int kTerms>
CPU_OPS_INLINE typename V::Floats polynomial(typename V::Floats x, const float (&coefficients)[kTerms]) {
  auto y = V::broadcast(coefficients[0]);
  CPU_OPS_UNROLL
  for (int i = 1; i < kTerms; ++i) y = V::fma(y, x, V::broadcast(coefficients[i]));
  return y;
}

template <class V>
CPU_OPS_INLINE typename V::Floats negative_abs(typename V::Floats x) {
  return bit_cast<typename V::Floats>(bit_cast<typename V::Bits>(x) | 0x80000000);
}

// Returns e^x, for x <= 0 only. It is exactly 1 at 0, and exactly 0 below -87, just before it would become denormal.
// It is computed as 2^n * 2^f, where n is the integer nearest to x * log2(e), and f the remainder.
template <class V>
CPU_OPS_INLINE typename V::Floats exp(typename V::Floats x) {
  using Floats = typename V::Floats;
  // A minimax fit of 2^f on [-1/2, 1/2], with a relative error of 9.2e-8.
  static constexpr float kExp2[] = {0.00132647355F, 0.00967151765F, 0.0555073395F, 0.240222424F, 0.693147004F, 1};
  // Floats of this size are 1 apart, so adding it rounds to the integer n. The low bits of the sum are then n + 127,
  // which is the exponent field of 2^n.
  constexpr float kRounder = 0x1.8p23F + 127;
  const Floats log2e = V::broadcast(1.44269504F);

  const Floats rounded = V::fma(x, log2e, V::broadcast(kRounder));
  const Floats fraction = V::fma(x, log2e, kRounder - rounded);
  const auto power = bit_cast<Floats>(bit_cast<typename V::Bits>(rounded) << 23);
  return x < -87.0F ? Floats{} : polynomial<V>(fraction, kExp2) * power;
}

// This uses only e^-|x|, which cannot overflow.
template <class V>
CPU_OPS_INLINE typename V::Floats sigmoid(typename V::Floats x) {
  const auto small = exp<V>(negative_abs<V>(x));
  return (x < 0.0F ? small : V::broadcast(1)) / (1.0F + small);
}

// Returns log(1 + e^x), as max(x, 0) + log(1 + y) with y = e^-|x|. That logarithm is 2 atanh(z), where z = y / (2 + y)
// is at most 1/3, so the Taylor series below has a relative error under 2e-8.
template <class V>
CPU_OPS_INLINE typename V::Floats softplus(typename V::Floats x) {
  static constexpr float kSeries[] = {2.0F / 13, 2.0F / 11, 2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3, 2};
  const auto y = exp<V>(negative_abs<V>(x));
  const auto z = y / (2.0F + y);
  return V::fma(z, polynomial<V>(z * z, kSeries), x < 0.0F ? typename V::Floats{} : x);
}

template <class V>
CPU_OPS_INLINE typename V::Floats tanh(typename V::Floats x) {
  // tanh(|x|) = (1 - e^-2|x|) / (1 + e^-2|x|), but the subtraction loses precision near zero. So for |x| < 1/4 this
  // uses the Taylor series, whose error there is under 1e-8.
  static constexpr float kSeries[] = {62.0F / 2835, -17.0F / 315, 2.0F / 15, -1.0F / 3, 1};
  const auto small = exp<V>(2.0F * negative_abs<V>(x));
  const auto far = (1.0F - small) / (1.0F + small);
  const auto square = x * x;
  return square < 0.0625F ? x * polynomial<V>(square, kSeries) : (x < 0.0F ? -far : far);
}

// The cumulative distribution function of the standard normal, for GELU. It computes the tail directly, because the
// usual (1 + erf(x / sqrt(2))) / 2 has a large relative error for negative x.
template <class V>
CPU_OPS_INLINE typename V::Floats normal_cdf(typename V::Floats x) {
  // A minimax fit of cdf(-|x|) e^(x^2 / 2) in t = 1 / (1 + |x| / 4), with a relative error of 5.2e-8.
  static constexpr float kTail[] = {0.0262958538F, -0.155638218F, 0.302079529F,  -0.212751701F, 0.206698969F,
                                    0.030758081F,  0.104322016F,  0.0984327719F, 0.099802658F};
  const auto t = 1.0F / (1.0F - 0.25F * negative_abs<V>(x));
  const auto tail = t * polynomial<V>(t, kTail) * exp<V>(-0.5F * x * x);
  return x < 0.0F ? tail : 1.0F - tail;
}

}  // namespace
}  // namespace cpu_ops
