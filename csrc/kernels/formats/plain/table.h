// The plain format's kernels for one ISA.
#pragma once

#include "contract/formats/plain.h"
#include "kernels/gemm/in_place.h"

namespace cpu_ops::plain {
namespace {

template <class Types, class T>
consteval InPlaceKernel in_place_kernel() {
  using V = typename Types::template For<T>;
  if constexpr (ReadsBInPlace<V>) {
    return {multiply_in_place<V, T>, V::kMaxTransposingRows};
  } else {
    return {};
  }
}

template <class Types>
constexpr Kernels kKernels = {
    .in_place = {in_place_kernel<Types, float>(), in_place_kernel<Types, BFloat16>(),
                 in_place_kernel<Types, Float16>()},
};

}  // namespace
}  // namespace cpu_ops::plain
