// What a linear layer computes:
//
//   y   = x * weight^T + bias, where x may first go through RMSNorm or LayerNorm
//   out = activation(y) * out_scale + residual
//
// In a gated layer, activation(y) is replaced by activation(gate part of y) * (up part of y).
#pragma once

#include "core/linear/norm.h"
#include "core/weights/weight.h"

namespace cpu_ops {

// A weight and its bias. The weight may hold more than this layer, as when all experts of an MoE are stacked in one.
struct Projection {
  const Weight* weight = nullptr;
  const std::byte* bias = nullptr;  // [N], or null.
  Index first_panel = 0;            // Where this layer starts in the weight.
};

// The steps that are fused before and after the GEMM.
struct Fusion {
  NormLayer norm;
  Activation activation = Activation::kNone;
  bool gated = false;
  float out_scale = 1;
};

// All that stays the same from one call of a layer to the next. It points to memory that must outlive it.
struct LinearLayer {
  WeightShape shape;
  Projection projection;

  // A gated layer may have its up part in a second weight of the same shape. If it has not, the first N / 2 rows of
  // `projection` are the gate part and the rest are the up part.
  Projection up;

  Fusion fusion;

  [[nodiscard]] Index out_columns() const { return fusion.gated && !up.weight ? shape.n / 2 : shape.n; }
};

// The memory that changes from one call to the next.
struct LinearBuffers {
  Rows<const std::byte> x;         // [M, K]
  Rows<const std::byte> residual;  // [M, out_columns], or null.
  Rows<std::byte> out;             // [M, out_columns]
};

}  // namespace cpu_ops
