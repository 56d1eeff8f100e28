// The plain format's kernels for one ISA.
#pragma once

#include "contract/formats/plain.h"
#include "kernels/gemm/in_place.h"

namespace cpu_ops::plain {
namespace {

// An instruction that multiplies several values of K at once needs them side by side, so its weight must be packed.
template <class Types, class T>
consteval auto in_place_kernel() -> void (*)(const Gemm&, const Matrix&) {
  using V = typename Types::template For<T>;
  if constexpr (V::kKMultiple == 1) {
    return multiply_in_place<V, T>;
  } else {
    return nullptr;
  }
}

template <class Types>
constexpr Kernels kKernels = {
    .multiply_in_place = {in_place_kernel<Types, float>(), in_place_kernel<Types, BFloat16>(),
                          in_place_kernel<Types, Float16>()},
};

}  // namespace
}  // namespace cpu_ops::plain
