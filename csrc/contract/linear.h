// The kernels behind a linear layer. docs/kernels.md gives the rules that all kernels keep.
#pragma once

#include "contract/types.h"

namespace cpu_ops {

// A rectangle of memory that a kernel pulls into the cache, spread evenly over its running time.
// Nothing is read from it, so it may reach past the end of a buffer.
struct Prefetch {
  const std::byte* data = nullptr;
  Index row_bytes = 0;
  Index rows = 1;
  Index stride_bytes = 0;
};

// sums[rows, panels * kPanel] = (or +=) left[rows, depth] * right[depth, panels * kPanel].
// Each sum is one chain in rising order of depth, so cutting a product along any axis keeps its bits.
struct Product {
  Rows<const std::byte> left;   // As LinearKernels::stage leaves it.
  Rows<const std::byte> right;  // One panel a row.

  Rows<float> sums;
  Index rows = 0;
  Index panels = 0;
  Index depth = 0;
  bool accumulate = false;
  Prefetch next;
};

// out = activation(sums + bias) * (up + up_bias) * scale + residual, without the operands that are null.
struct Epilogue {
  Rows<const float> sums;
  const float* up = nullptr;          // Has the stride of sums.
  const float* row_scales = nullptr;  // Multiply both, before anything else.
  const std::byte* bias = nullptr;
  const std::byte* up_bias = nullptr;
  Activation activation = Activation::kNone;
  float scale = 1;
  Rows<const std::byte> residual;
  Rows<std::byte> out;
  Index rows = 0;
  Index columns = 0;
};

// Factors for a left operand [rows, depth].
struct Scaling {
  const float* by_row = nullptr;
  const std::byte* by_depth = nullptr;
};

inline constexpr Index kPlainDepth = 8;

// With more rows than this, packing a weight [columns, depth] on the way beats transposing it in registers.
inline constexpr Index kTransposingRows = 2;

struct LinearKernels {
  // The height of the tallest tile. Up to this many rows, a product passes over its panels once.
  Index tile_rows;

  // The element of a left operand: float32, or bfloat16 for dot instructions. Softmax weights are rounded to it.
  Index left_bytes;

  // Both operands are padded with zeros to a multiple of this depth, and a product is cut only at multiples of it.
  Index depth_multiple;

  // The width of the tile that a product of so many rows runs on.
  Index (*tile_panels)(Index rows);

  // Lays weight[columns, depth] out as panels, and fills the last one with zeros.
  void (*pack)(const Matrix& weight, Index columns, Index depth, Rows<std::byte> panels, const Prefetch& next);

  // Copies one column of a panel to out[depth].
  void (*unpack)(const std::byte* panel, Index column, Index depth, std::byte* out);

  // Converts in[rows, depth] to the left operand of a product. May write up to a multiple of kPanel.
  void (*stage)(Rows<const std::byte> in, Index rows, Index depth, Rows<std::byte> left);

  // The two halves of RMSNorm.
  float (*sum_squares)(const std::byte* row, Index depth);
  void (*stage_scaled)(Rows<const std::byte> in, Index rows, Index depth, const Scaling&, Rows<std::byte> left);

  void (*multiply)(const Product&);

  // The same bits from weight[columns, depth] where it lies, in place of `right`: for rows too few to repay packing.
  // One of its strides is 1, and the depth is a multiple of kPlainDepth. Null if the ISA has no such kernel.
  void (*multiply_plain)(const Product&, const Matrix& weight);

  void (*finish)(const Epilogue&);

  // out[columns] = the sum of weights[i] * rows[i], in rising order of i, without the rows that are null.
  void (*blend)(const std::byte* const* rows, const float* weights, Index count, Index columns, std::byte* out);
};

}  // namespace cpu_ops
