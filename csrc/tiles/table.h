// Builds an ISA's table from its vector type.
#pragma once

#include "contract/isa.h"
#include "tiles/attention.h"
#include "tiles/epilogue.h"
#include "tiles/plain_product.h"
#include "tiles/roofline.h"
#include "tiles/sampling.h"

namespace cpu_ops {
namespace {

template <class V, class T>
consteval Kernels make_kernels() {
  return {
      .element_bytes = sizeof(T),
      .linear = {kTileRows<V>, tile_panels<V>, pack<V, T>, unpack<T>, stage<V, T>, multiply<V, T>, multiply_plain<V, T>,
                 finish<V, T>},
      .attention = {write_block<V, T>, attend<V, T>, merge<V>, normalize<V, T>},
      .sampling = {max_logit<V, T>, weigh_logits<V, T>},
  };
}

template <class V>
consteval Isa make_isa(const char* name, Features needs) {
  return {
      .name = name,
      .needs = needs,
      .kernels = {make_kernels<V, float>(), make_kernels<V, BFloat16>(), make_kernels<V, Float16>()},
      .roofline = {peak_multiply_add<V>, peak_read<V>},
  };
}

}  // namespace
}  // namespace cpu_ops
