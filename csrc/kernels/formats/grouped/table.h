// The grouped format's kernels for one ISA.
#pragma once

#include "kernels/formats/grouped/dequantize.h"
#include "kernels/formats/grouped/gemm.h"
#include "kernels/formats/grouped/quantize.h"
#include "kernels/formats/grouped/scales.h"

namespace cpu_ops::grouped {
namespace {

template <class Dot, class T, Codes kCodes>
consteval GemmKernels gemm_kernels() {
  return {
      .a_bytes = ceil_div(sizeof(AChunk<typename Dot::Element>), kChunk),
      .nr_panels = nr_panels<typename Dot::V>,
      .pack_a = pack_a<Dot, T>,
      .multiply = GroupedLoops<Dot, kCodes>::multiply,
  };
}

// Fills in the kernels for activations of type T, which `dtype` names.
template <class Types, class T, int... kKinds>
consteval void add_dtype(Kernels& kernels, Dtype dtype, std::integer_sequence<int, kKinds...> /*all codes*/) {
  using V = typename Types::Fma;
  const auto type = static_cast<int>(dtype);
  ((kernels.float_inputs[type][kKinds] = gemm_kernels<FloatDotOf<Types, T>, T, Codes{kKinds}>()), ...);
  ((kernels.int8_inputs[type][kKinds] = gemm_kernels<Int8DotOf<Types, Codes{kKinds}>, T, Codes{kKinds}>()), ...);
  kernels.dequantize[type] = dequantize<V, T>;
  kernels.quantize[type][static_cast<int>(Codes::k4Bit)] = quantize<V, T, Codes::k4Bit>;
  kernels.quantize[type][static_cast<int>(Codes::k5Bit)] = quantize<V, T, Codes::k5Bit>;
  kernels.quantize[type][static_cast<int>(Codes::k6Bit)] = quantize<V, T, Codes::k6Bit>;
  kernels.quantize[type][static_cast<int>(Codes::k8Bit)] = quantize<V, T, Codes::k8Bit>;
}

template <class Types, int... kKinds>
consteval Kernels make_kernels(std::integer_sequence<int, kKinds...> /*all scales*/) {
  Kernels kernels = {.read_block = {read_block<typename Types::Fma, Scales{kKinds}>...}};
  constexpr std::make_integer_sequence<int, kCodeKinds> kAllCodes;
  add_dtype<Types, float>(kernels, Dtype::kFloat32, kAllCodes);
  add_dtype<Types, BFloat16>(kernels, Dtype::kBFloat16, kAllCodes);
  add_dtype<Types, Float16>(kernels, Dtype::kFloat16, kAllCodes);
  return kernels;
}

template <class Types>
constexpr Kernels kKernels = make_kernels<Types>(std::make_integer_sequence<int, kScaleKinds>());

}  // namespace
}  // namespace cpu_ops::grouped
