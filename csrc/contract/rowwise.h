// Kernels that make one pass over rows: the steps before and after a GEMM, and sampling.
#pragma once

#include "contract/gemm.h"

namespace cpu_ops {

// The values are those of the ops' `activation` argument. A linear op takes the first kLinearActivations of them.
// kClampedSwiglu is for gpt-oss's experts: gate * sigmoid(1.702 * gate) * (up + 1), with gate and |up| at most 7.
// kSquaredRelu is for Nemotron-H's, which have no gate.
enum class Activation : std::uint8_t { kNone, kRelu, kSilu, kGelu, kGeluTanh, kClampedSwiglu, kSquaredRelu };
inline constexpr int kLinearActivations = 5;
inline constexpr int kActivations = 7;

// Turns a block of a GEMM's float32 result into output, with a single rounding:
//
//   out[m, n] = activation(c * row_scales + bias) * (up * row_scales + up_bias) * scale + residual
//
// Operands that are null are left out.
struct EpilogueBlock {
  Rows<const float> c;
  const float* up = nullptr;          // The second half of a gated layer's result. It has the stride of `c`.
  const float* row_scales = nullptr;  // [m]. They undo the scaling of activations that were quantised to int8.
  const std::byte* bias = nullptr;
  const std::byte* up_bias = nullptr;
  Activation activation = Activation::kNone;
  float scale = 1;
  Rows<const std::byte> residual;
  Rows<std::byte> out;
  Index m = 0;
  Index n = 0;
};

// Rotary embedding, with an optional RMSNorm before it, and a single rounding. Each row is one head of one token, and
// its halves x1 and x2 become:
//
//   | x1 * cos1 - x2 * sin1 | x2 * cos2 + x1 * sin2 |
struct RotaryBlock {
  Rows<const std::byte> x;
  Rows<const float> cos;  // Heads of one token share a row, with a stride of 0.
  Rows<const float> sin;
  Index second_half = 0;  // Where cos2 and sin2 start in their rows. It is 0 if they are the same as cos1 and sin1.
  const float* norm_factors = nullptr;     // [rows], or null for no norm. With a norm, x is x * factor * weight.
  const std::byte* norm_weight = nullptr;  // [head_size]
  Rows<std::byte> out;
  Index rows = 0;
  Index head_size = 0;  // An even number.
};

struct RowwiseKernels {
  // The first half of a norm: the sum of a row, and that of (row[i] - mean)^2.
  float (*sum)(const std::byte* row, Index k);
  float (*sum_squares)(const std::byte* row, Index k, float mean);

  // The second half, for one row. In a linear layer, GemmKernels::pack_a_normalized takes its place.
  void (*normalize)(const std::byte* row, Index k, const Norm&, std::byte* out);

  void (*apply_epilogue)(const EpilogueBlock&);

  void (*rotate)(const RotaryBlock&);

  // Converts a row to float32.
  void (*widen)(const std::byte* row, Index count, float* out);

  // squares[i] = row[i]^2, for a caller that needs them added in a given order.
  void (*square)(const std::byte* row, Index count, float* squares);

  // out[n] = the sum of weights[i] * rows[i][n], in rising order of i, skipping null rows. It combines MoE experts.
  void (*weighted_sum)(const std::byte* const* rows, const float* weights, Index count, Index n, std::byte* out);

  // The largest logit. NaN counts as -infinity.
  float (*max_logit)(const std::byte* logits, Index count);

  // weights[i] = exp((logits[i] - max) * scale), a softmax that is not yet normalised. Returns the sum of the weights.
  float (*exp_logits)(const std::byte* logits, Index count, float max, float scale, float* weights);
};

}  // namespace cpu_ops
