// Builds an ISA's table from its vector type.
#pragma once

#include "contract/isa.h"
#include "tiles/attention.h"
#include "tiles/decoding_product.h"
#include "tiles/epilogue.h"
#include "tiles/expand.h"
#include "tiles/float8.h"
#include "tiles/integer_product.h"
#include "tiles/norm.h"
#include "tiles/plain_product.h"
#include "tiles/roofline.h"
#include "tiles/sampling.h"

namespace cpu_ops {
namespace {

template <class V, Code kCode>
consteval QuantizedKernels decoding_kernels() {
  return {sizeof(typename V::Left), kCode == Code::kInt4 ? 8 : 0, decoding_panels<V, kCode>,
          multiply_decoding<V, kCode>};
}

template <class V, class T, Code kCode>
consteval QuantizedKernels integer_kernels() {
  using Tiles = IntegerTiles<V, kCode>;
  using Left = typename Tiles::Left;
  return {sizeof(Left),
          kCode == Code::kInt4 ? 8 : V::kInt8Offset,
          TileRunner<Tiles>::tile_panels,
          multiply_integers<V, kCode>,
          find_range<V, T>,
          quantize<V, T, Left>};
}

template <class V, class T, class Stored>
consteval AttentionKernels attention_kernels(void (*write)(const CacheWrite&)) {
  return {sizeof(Stored),    kLoadGain<Stored>, sizeof(typename V::Left), stage<V, T>, write,
          attend<V, Stored>, merge<V>,          normalize<V, T>};
}

// V does T. Fma is for a float8 cache, whatever T is, and Integer for int8 inputs.
template <class V, class T, class Fma, class Integer>
consteval Kernels make_kernels() {
  Kernels kernels = {
      .element_bytes = sizeof(T),
      .linear = {kTileRows<V>, sizeof(typename V::Left), V::kPack, tile_panels<V>, pack<V, T>, unpack<V, T>,
                 stage<V, T>, sum_squares<V, T>, stage_scaled<V, T>, multiply<V, T>, nullptr, finish<V, T>,
                 blend<V, T>},
      .decoding = {decoding_kernels<V, Code::kInt8>(), decoding_kernels<V, Code::kInt4>(),
                   decoding_kernels<V, Code::kFloat8>()},
      .integer = {integer_kernels<Integer, T, Code::kInt8>(), integer_kernels<Integer, T, Code::kInt4>()},
      .attention = {attention_kernels<V, T, T>(write_block<V, T>),
                    attention_kernels<Fma, T, Float8E4M3>(write_float8_block<Fma, T, Float8E4M3>),
                    attention_kernels<Fma, T, Float8E5M2>(write_float8_block<Fma, T, Float8E5M2>)},
      .sampling = {max_logit<V, T>, weigh_logits<V, T>},
      .roofline = {peak_multiply_add<V, T>, peak_read<V>},
  };
  if constexpr (V::kPack == 1) kernels.linear.multiply_plain = multiply_plain<V, T>;
  return kernels;
}

// Each type is the one before it, or derives from that and needs all that it needs.
template <class V, class ForBFloat16 = V, class ForIntegers = ForBFloat16>
consteval Isa make_isa(const char* name) {
  return {name,
          ForIntegers::kNeeds,
          {make_kernels<V, float, V, ForIntegers>(), make_kernels<ForBFloat16, BFloat16, V, ForIntegers>(),
           make_kernels<V, Float16, V, ForIntegers>()},
          {sizeof(typename V::Bits), expand<V>, multiply_compressed<ForBFloat16>}};
}

}  // namespace
}  // namespace cpu_ops
