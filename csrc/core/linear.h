// out = activation(norm(x) * weight^T + bias) * up * out_scale + residual
#pragma once

#include <optional>
#include <utility>

#include "core/compressed_weight.h"
#include "core/quantized_weight.h"

namespace cpu_ops {

// In one of four forms.
struct Weight {
  Rows<const std::byte> panels;
  Matrix plain;
  std::optional<QuantizedWeight> quantized;
  std::optional<CompressedWeight> compressed;
  const std::byte* bias = nullptr;
};

// x / sqrt(mean(x^2) + eps) * weight
struct RmsNorm {
  const std::byte* weight = nullptr;  // Null for no norm.
  float eps = 0;
};

struct Linear {
  WeightShape shape;  // With the dtype of x.
  Index rows = 0;
  Rows<const std::byte> x;
  RmsNorm norm;
  Weight weight;
  Activation activation = Activation::kNone;

  // The activated columns are multiplied by those of `up`, which has the shape and layout of `weight`. Without `up`,
  // the first half of the columns is multiplied by the second.
  bool gated = false;
  std::optional<Weight> up;

  float out_scale = 1;
  Rows<const std::byte> residual;
  Rows<std::byte> out;

  [[nodiscard]] bool is_compressed() const { return weight.compressed || (up && up->compressed); }
  [[nodiscard]] Index out_columns() const { return gated && !up ? shape.columns / 2 : shape.columns; }
};

// Opens what pack_weight(), pack_quantized() or a Compressor made. A quantised weight serves any `dtype` of x.
std::pair<WeightShape, Weight> open_any_packed(const Context& context, const char* op, std::span<const std::byte> bytes,
                                               Dtype dtype);

void linear(const Context& context, const Linear& call);

// Layers of any number of rows, in one parallel region. None is empty, and all weights have one form.
void linear_group(const Context& context, std::span<const Linear> calls);

}  // namespace cpu_ops
