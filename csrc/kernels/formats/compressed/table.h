// The compressed format's kernels for one ISA.
#pragma once

#include "kernels/formats/compressed/gemm.h"

namespace cpu_ops::compressed {
namespace {

template <class Types>
constexpr Kernels kKernels = {
    .vector_bytes = sizeof(typename Types::Fma::Bits),
    .decompress = decompress<typename Types::Fma>,
    .multiply = multiply_compressed<typename Types::template For<BFloat16>>,
};

}  // namespace
}  // namespace cpu_ops::compressed
