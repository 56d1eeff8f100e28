// Builds an ISA's table from its vector type.
#pragma once

#include "contract/isa.h"
#include "tiles/attention.h"
#include "tiles/epilogue.h"
#include "tiles/norm.h"
#include "tiles/plain_product.h"
#include "tiles/roofline.h"
#include "tiles/sampling.h"

namespace cpu_ops {
namespace {

template <class V, class T>
consteval Kernels make_kernels() {
  Kernels kernels = {
      .element_bytes = sizeof(T),
      .linear = {kTileRows<V>, sizeof(typename V::Left), V::kPack, tile_panels<V>, pack<V, T>, unpack<V, T>,
                 stage<V, T>, sum_squares<V, T>, stage_scaled<V, T>, multiply<V, T>, nullptr, finish<V, T>},
      .attention = {write_block<V, T>, attend<V, T>, merge<V>, normalize<V, T>},
      .sampling = {max_logit<V, T>, weigh_logits<V, T>},
      .roofline = {peak_multiply_add<V, T>, peak_read<V>},
  };
  if constexpr (V::kPack == 1) kernels.linear.multiply_plain = multiply_plain<V, T>;
  return kernels;
}

// ForBFloat16 is V, or derives from it and needs all that V needs.
template <class V, class ForBFloat16 = V>
consteval Isa make_isa(const char* name) {
  return {name,
          ForBFloat16::kNeeds,
          {make_kernels<V, float>(), make_kernels<ForBFloat16, BFloat16>(), make_kernels<V, Float16>()}};
}

}  // namespace
}  // namespace cpu_ops
