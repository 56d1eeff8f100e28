// The packed format's kernels for one ISA. It has only one of its own, since kernels/gemm/ packs and multiplies it.
#pragma once

#include "contract/formats/packed.h"
#include "kernels/gemm/pack.h"

namespace cpu_ops::packed {
namespace {

template <class Types, class T>
void unpack_column(const std::byte* panel, Index column, Index k, std::byte* out) {
  using V = typename Types::template For<T>;
  for (Index i = 0; i < k; ++i) as<T>(out)[i] = as<T>(panel)[panel_index<V>(i, column)];
}

template <class Types>
constexpr Kernels kKernels = {
    .unpack_column = {unpack_column<Types, float>, unpack_column<Types, BFloat16>, unpack_column<Types, Float16>},
};

}  // namespace
}  // namespace cpu_ops::packed
