// Rotating both operands of a GEMM along K, which leaves their product as it is.
//
// Each kRotationK values get fixed random signs, and are multiplied by a Hadamard matrix, scaled to be orthogonal. That
// spreads an outlier over all of them, so that a whole block can share one scale. A value costs six additions.
//
// The signs and the matrix are part of the stored format.
#pragma once

#include "contract/formats/quantized.h"
#include "kernels/simd/vector.h"

namespace cpu_ops::quantized {
namespace {

struct RotationSigns {
  float entries[kRotationK] = {};

  consteval RotationSigns() {
    constexpr std::uint64_t kIsNegative = 0x243f6a8885a308d3;  // The first bits of the fraction of pi.
    for (int i = 0; i < kRotationK; ++i) entries[i] = (kIsNegative >> i & 1) != 0 ? -0.125F : 0.125F;
  }
};
inline constexpr RotationSigns kRotationSigns;

// The Hadamard transform across the vectors of an array, lane by lane.
template <class Floats, int kCount>
CPU_OPS_INLINE void hadamard_across(Floats (&x)[kCount]) {
  CPU_OPS_UNROLL
  for (int stride = 1; stride < kCount; stride *= 2) {
    CPU_OPS_UNROLL
    for (int pair = 0; pair < kCount / 2; ++pair) {
      const int i = pair / stride * 2 * stride + pair % stride;
      const Floats sum = x[i] + x[i + stride];
      x[i + stride] = x[i] - x[i + stride];
      x[i] = sum;
    }
  }
}

// The same across the lanes of one vector. Multiplying by 1 or -1 is exact, so it has the same bits at any width.
template <class V, int kStride = 1>
CPU_OPS_INLINE typename V::Floats hadamard_within(typename V::Floats x) {
  if constexpr (kStride == V::kLanes) {
    return x;
  } else {
    return [&]<int... kAt>(std::integer_sequence<int, kAt...> /*lanes*/) CPU_OPS_INLINE_LAMBDA {
      const typename V::Floats signs = {((kAt & kStride) != 0 ? -1.0F : 1.0F)...};
      return hadamard_within<V, 2 * kStride>(V::fma(x, signs, shuffle<(kAt ^ kStride)...>(x, x)));
    }(std::make_integer_sequence<int, V::kLanes>());
  }
}

// Rotates kRotationK consecutive values, or with kBack undoes that.
template <class V, bool kBack = false>
CPU_OPS_INLINE void rotate_values(typename V::Floats (&x)[kRotationK / V::kLanes]) {
  const auto apply_signs = [&]() CPU_OPS_INLINE_LAMBDA {
    CPU_OPS_UNROLL
    for (int v = 0; v < kRotationK / V::kLanes; ++v) x[v] *= V::load(kRotationSigns.entries + v * V::kLanes);
  };
  if constexpr (!kBack) apply_signs();
  CPU_OPS_UNROLL
  for (auto& part : x) part = hadamard_within<V>(part);
  hadamard_across(x);
  if constexpr (kBack) apply_signs();
}

// Writes a row to `out` as float32, padded with zeros to a multiple of kRotationK, and rotated if that is asked for.
// load(k, count) gives a vector of it, as load_some() does.
template <class V, class Load>
CPU_OPS_INLINE void load_row_with(const Load load, Index k_size, bool rotates, float* out) {
  constexpr int kVectors = kRotationK / V::kLanes;
  const auto put = [&](Index k, auto vector_at) CPU_OPS_INLINE_LAMBDA {
    typename V::Floats x[kVectors];
    CPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) x[v] = vector_at(k + v * V::kLanes);
    if (rotates) rotate_values<V>(x);
    CPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) V::store(out + k + v * V::kLanes, x[v]);
  };
  Index k = 0;
  for (; k + kRotationK <= k_size; k += kRotationK)
    put(k, [&](Index at) CPU_OPS_INLINE_LAMBDA { return load(at, V::kLanes); });
  if (k == k_size) return;
  CPU_OPS_ROLLED
  for (Index at = k; at < k + kRotationK; at += V::kLanes) {
    V::store(out + at, at < k_size ? load(at, k_size - at) : typename V::Floats{});
  }
  put(k, [&](Index at) CPU_OPS_INLINE_LAMBDA { return V::load(out + at); });
}

template <class V, class T>
void load_row(const std::byte* row, Index k_size, bool rotates, float* out) {
  load_row_with<V>([=](Index k, Index count) CPU_OPS_INLINE_LAMBDA { return load_some<V>(as<T>(row) + k, count); },
                   k_size, rotates, out);
}

template <class V>
void rotate_back(float* values, Index k_size) {
  using Group = typename V::Floats[kRotationK / V::kLanes];
  for (Index k = 0; k < k_size; k += kRotationK) {
    Group x;
    __builtin_memcpy(x, values + k, sizeof x);
    rotate_values<V, /*kBack=*/true>(x);
    __builtin_memcpy(values + k, x, sizeof x);
  }
}

}  // namespace
}  // namespace cpu_ops::quantized
