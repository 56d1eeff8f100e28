// The causal convolution that comes before a recurrence. contract/recurrent.h defines it.
#pragma once

#include "contract/recurrent.h"
#include "kernels/rowwise/activation.h"

namespace cpu_ops {
namespace {

// The block is passed by value, so that the compiler knows that no store changes it.
template <class V, class T>
void convolve_copy(const ConvBlock block) {
  const Index history = block.width - 1;
  const auto state_row = [&](Index i) { return as<T>(block.state.data) + i * block.state.stride; };
  // The tokens before the first have negative numbers.
  const auto input_row = [&](Index token) -> const T* {
    return token < 0 ? state_row(history + token) : as<T>(block.x.data) + token * block.x.stride;
  };

  for (Index token = 0; token < block.tokens; ++token) {
    const T* window[kMaxConvWidth];
    for (Index i = 0; i < block.width; ++i) window[i] = input_row(token - history + i);
    T* const out = as<T>(block.out.data) + token * block.out.stride;
    for (Index c = 0; c < block.channels; c += V::kLanes) {
      const Index count = block.channels - c;
      auto sum = block.bias ? load_some<V>(as<T>(block.bias) + c, count) : typename V::Floats{};
      for (Index i = 0; i < block.width; ++i) {
        const T* const weight = as<T>(block.weight.data) + i * block.weight.stride;
        sum = V::fma(load_some<V>(weight + c, count), load_some<V>(window[i] + c, count), sum);
      }
      store_some<V>(out + c, block.silu ? activate<V, Activation::kSilu>(sum) : sum, count);
    }
  }

  // With few tokens, some rows move within the state. They move towards its start, so none is overwritten too early.
  if (block.tokens == 0) return;
  for (Index i = 0; i < history; ++i) copy(state_row(i), input_row(block.tokens - history + i), block.channels);
}

template <class V, class T>
void convolve(const ConvBlock& block) {
  convolve_copy<V, T>(block);
}

}  // namespace
}  // namespace cpu_ops
