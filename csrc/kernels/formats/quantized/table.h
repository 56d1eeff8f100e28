// The quantised format's kernels for one ISA.
#pragma once

#include "kernels/formats/quantized/gemm.h"
#include "kernels/formats/quantized/quantize.h"
#include "kernels/formats/quantized/scales.h"

namespace cpu_ops::quantized {
namespace {

// Whether some type multiplies these codes by this kind of A.
template <class Types>
consteval bool is_used(AType type, Codes codes) {
  if (has_multipliers(codes)) return type == AType::kInteger && Types::Int8::kHasByteDot;
  if (codes == Codes::k12Bit) return type == AType::kInteger;
  if (codes == Codes::kFloat8) return type == AType::kFloat;
  return type != AType::kInteger || codes == Codes::k4Bit || codes == Codes::k8Bit;
}

template <class Types, class T, AType kType, Codes kCodes>
consteval GemmKernels gemm_kernels() {
  if constexpr (is_used<Types>(kType, kCodes)) {
    using Dot = decltype(choose_dot<Types, T, kType, kCodes>());
    using Gemm = QuantizedGemm<Dot, kType, kCodes>;
    return {
        .a_bytes = sizeof(typename Dot::Element),
        .max_span = Gemm::kMaxSpan,
        .code_order = Gemm::kCodeOrder,
        .nr_panels = Gemm::nr_panels,
        .pack_a = Gemm::template pack_a<T>,
        .multiply = Gemm::multiply,
    };
  }
  return {};
}

// Fills in the kernels for activations of type T, which `dtype` names. kAt runs over the ATypes and the kinds of codes.
template <class Types, class T, int... kAt>
consteval void add_dtype(Kernels& kernels, Dtype dtype, std::integer_sequence<int, kAt...> /*all*/) {
  const auto type = static_cast<int>(dtype);
  ((kernels.gemm[type][kAt / kCodeKinds][kAt % kCodeKinds] =
        gemm_kernels<Types, T, AType{kAt / kCodeKinds}, Codes{kAt % kCodeKinds}>()),
   ...);
  kernels.find_range[type] = find_range<typename Types::Fma, T>;
  kernels.load_row[type] = load_row<typename Types::Fma, T>;
}

template <class V, Codes kCodes, Scales kScales>
consteval void add_quantizer(Kernels& kernels) {
  kernels.quantize[static_cast<int>(kCodes)][static_cast<int>(kScales)] = quantize<V, kCodes, kScales>;
}

template <class Types, int... kKinds>
consteval Kernels make_kernels(std::integer_sequence<int, kKinds...> /*all scales*/) {
  using V = typename Types::Fma;
  Kernels kernels = {
      .read_factors = {read_factors<V, Scales{kKinds}>...}, .decoded_k = V::kDecodedK, .rotate_back = rotate_back<V>};
  constexpr std::make_integer_sequence<int, kATypes * kCodeKinds> kAll;
  add_dtype<Types, float>(kernels, Dtype::kFloat32, kAll);
  add_dtype<Types, BFloat16>(kernels, Dtype::kBFloat16, kAll);
  add_dtype<Types, Float16>(kernels, Dtype::kFloat16, kAll);
  add_quantizer<V, Codes::k4Bit, Scales::kMultipliersAsScales>(kernels);
  add_quantizer<V, Codes::k5Bit, Scales::kMultipliersAsScales>(kernels);
  add_quantizer<V, Codes::k6Bit, Scales::kQ6K>(kernels);
  add_quantizer<V, Codes::k8Bit, Scales::kAffine>(kernels);
  add_quantizer<V, Codes::k12Bit, Scales::kAffine>(kernels);
  return kernels;
}

template <class Types>
constexpr Kernels kKernels = make_kernels<Types>(std::make_integer_sequence<int, kScaleKinds>());

}  // namespace
}  // namespace cpu_ops::quantized
