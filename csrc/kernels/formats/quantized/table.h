// The quantised format's kernels for one ISA.
#pragma once

#include "kernels/formats/quantized/float_gemm.h"
#include "kernels/formats/quantized/int8_gemm.h"
#include "kernels/formats/quantized/quantize_a.h"
#include "kernels/formats/quantized/read_block.h"

namespace cpu_ops::quantized {
namespace {

template <class Types, class T, Code kCode>
consteval CodeKernels float_kernels() {
  using V = typename Types::template For<T>;
  return {
      .a_bytes = sizeof(typename V::PackedA),
      .nr_panels = float_input_nr_panels<V, kCode>,
      .code_order = kCode == Code::kFloat8 ? kPlainOrder : kQuadOrder,
      .code_offset = kCode == Code::kInt4 ? kInt4Offset : 0,
      .multiply = multiply_float_inputs<V, kCode>,
      .find_range = nullptr,
      .quantize_a = nullptr,
  };
}

template <class Types, class T, Code kCode>
consteval CodeKernels int8_kernels() {
  using V = typename Types::Int8;
  using Microkernels = Int8Microkernels<V, kCode>;
  using Operands = typename Microkernels::Operands;
  return {
      .a_bytes = sizeof(typename Operands::PackedA),
      .nr_panels = GemmLoops<Microkernels>::nr_panels,
      .code_order = Operands::kCodeOrder,
      .code_offset = Operands::kCodeOffset,
      .multiply = multiply_int8_inputs<V, kCode>,
      .find_range = find_range<V, T>,
      .quantize_a = quantize_a<V, T, typename Operands::PackedA, typename Microkernels::Order>,
  };
}

// Fills in the kernels for activations of type T, which `dtype` names.
template <class Types, class T>
consteval void add_dtype(Kernels& kernels, Dtype dtype) {
  CodeKernels* const floats = kernels.float_inputs[static_cast<int>(dtype)];
  floats[static_cast<int>(Code::kInt8)] = float_kernels<Types, T, Code::kInt8>();
  floats[static_cast<int>(Code::kInt4)] = float_kernels<Types, T, Code::kInt4>();
  floats[static_cast<int>(Code::kFloat8)] = float_kernels<Types, T, Code::kFloat8>();
  CodeKernels* const integers = kernels.int8_inputs[static_cast<int>(dtype)];
  integers[static_cast<int>(Code::kInt8)] = int8_kernels<Types, T, Code::kInt8>();
  integers[static_cast<int>(Code::kInt4)] = int8_kernels<Types, T, Code::kInt4>();
}

template <class Types>
consteval Kernels make_kernels() {
  Kernels kernels = {.read_block = read_block<typename Types::Fma>};
  add_dtype<Types, float>(kernels, Dtype::kFloat32);
  add_dtype<Types, BFloat16>(kernels, Dtype::kBFloat16);
  add_dtype<Types, Float16>(kernels, Dtype::kFloat16);
  return kernels;
}

template <class Types>
constexpr Kernels kKernels = make_kernels<Types>();

}  // namespace
}  // namespace cpu_ops::quantized
