// Builds an ISA's table of kernels, by instantiating every kernel template for that ISA's vector types.
//
// The table is made at compile time. So no code that was compiled with an ISA's flags runs when the library is loaded.
#pragma once

#include "contract/isa.h"
#include "kernels/attention/attend.h"
#include "kernels/attention/attend_in_place.h"
#include "kernels/attention/attend_latent.h"
#include "kernels/attention/float8_block.h"
#include "kernels/gemm/gemm.h"
#include "kernels/gemm/pack.h"
#include "kernels/gemm/roofline.h"
#include "kernels/recurrent/conv.h"
#include "kernels/recurrent/scan.h"
#include "kernels/rowwise/epilogue.h"
#include "kernels/rowwise/norm.h"
#include "kernels/rowwise/rotary.h"
#include "kernels/rowwise/sampling.h"
#include "kernels/simd/vector_types.h"

// The build writes this file. It includes kernels/formats/NAME/table.h for each weight format, which must define the
// variable template NAME::kKernels<VectorTypes<...>>, of type NAME::Kernels.
#include "format_kernels.inc"

namespace cpu_ops {
namespace {

template <class V, class T>
consteval GemmKernels gemm_kernels() {
  return {
      .mr = kMaxMr<V>,
      .a_bytes = sizeof(typename V::PackedA),
      .k_multiple = V::kKMultiple,
      .nr_panels = nr_panels<V>,
      .pack_a = pack_a<V, T>,
      .pack_a_normalized = pack_a_normalized<V, T>,
      .pack_b = pack_b<V, T>,
      .multiply = multiply<V, T>,
  };
}

template <class V, class T>
consteval RowwiseKernels rowwise_kernels() {
  return {
      .sum = sum<V, T>,
      .sum_squares = sum_squares<V, T>,
      .normalize = normalize_row<V, T>,
      .apply_epilogue = apply_epilogue<V, T>,
      .rotate = rotate<V, T>,
      .widen = widen<V, T>,
      .square = square<V, T>,
      .weighted_sum = weighted_sum<V, T>,
      .max_logit = max_logit<V, T>,
      .exp_logits = exp_logits<V, T>,
  };
}

// Attention makes its A operands a row at a time, and multiplies any range of their rows. So it keeps them row-major.
template <class V>
struct WithRowMajorA : V {
  static constexpr bool kInterleavesA = false;
};

// T is the type of queries and outputs, and Cached that of the keys and values in the cache.
template <class V, class T, class Cached>
consteval AttentionKernels attention_kernels(void (*write)(const CacheWrite&)) {
  AttentionKernels kernels = {
      .cache_bytes = sizeof(Cached),
      .load_factor = kLoadFactor<Cached>,
      .query_bytes = sizeof(typename V::PackedA),
      .pack_queries = pack_a<V, T>,
      .write = write,
      .attend = attend<V, Cached>,
      .merge = merge<V>,
      .normalize = normalize<V, T>,
  };
  if constexpr (std::is_same_v<T, Cached> && ReadsBInPlace<V>) {
    kernels.max_rows_in_place = V::kMaxTransposingRows;
    kernels.attend_in_place = attend_in_place<V, T>;
  }
  if constexpr (std::is_same_v<Cached, BFloat16> && LoadsPairs<V>) kernels.attend_latent = attend_latent<V>;
  return kernels;
}

// The kernels for activations of type T. A float8 cache is always widened to float32, so it takes the FMA vector type.
template <class Types, class T>
consteval Kernels dtype_kernels() {
  using V = typename Types::template For<T>;
  using Attention = std::conditional_t<V::kInterleavesA, WithRowMajorA<V>, V>;
  using Fma = typename Types::Fma;
  return {
      .gemm = gemm_kernels<V, T>(),
      .rowwise = rowwise_kernels<V, T>(),
      .attention = {attention_kernels<Attention, T, T>(write_block<V, T>),
                    attention_kernels<Fma, T, Float8E4M3>(write_float8_block<Fma, T, Float8E4M3>),
                    attention_kernels<Fma, T, Float8E5M2>(write_float8_block<Fma, T, Float8E5M2>)},
      .recurrent = {.convolve = convolve<Fma, T>,
                    .scan = {scan<Fma, T, ScanRule::kMamba2>, scan<Fma, T, ScanRule::kGatedDelta>}},
      .roofline = {.multiply_add = peak_multiply_add<V, T>, .read = peak_read<V>},
  };
}

template <class Types>
consteval FormatKernels format_kernels() {
  return {
#define CPU_OPS_FORMAT(name) .name = &name::kKernels<Types>,
#include "formats.inc"
#undef CPU_OPS_FORMAT
  };
}

// VectorTypes says what the three types are for.
template <class Fma, class ForBFloat16 = Fma, class ForInt8 = ForBFloat16>
consteval Isa make_isa(const char* name) {
  using Types = VectorTypes<Fma, ForBFloat16, ForInt8>;
  return {
      .name = name,
      .needs = ForInt8::kNeeds,
      .kernels = {dtype_kernels<Types, float>(), dtype_kernels<Types, BFloat16>(), dtype_kernels<Types, Float16>()},
      .formats = format_kernels<Types>(),
  };
}

}  // namespace
}  // namespace cpu_ops
