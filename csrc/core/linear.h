// out = activation(x * weight^T + bias) * out_scale + residual
#pragma once

#include "core/packed_weight.h"

namespace cpu_ops {

struct Linear {
  WeightShape shape;
  Index rows = 0;
  Rows<const std::byte> x;
  Rows<const std::byte> panels;  // The weight, if it is packed.
  Matrix plain;                  // The weight, if it is not.
  const std::byte* bias = nullptr;
  Activation activation = Activation::kNone;
  bool gated = false;  // The first half of the columns is activated, and multiplied by the second.
  float out_scale = 1;
  Rows<const std::byte> residual;
  Rows<std::byte> out;

  [[nodiscard]] Index out_columns() const { return gated ? shape.columns / 2 : shape.columns; }
};

void linear(const Context& context, const Linear& call);

}  // namespace cpu_ops
