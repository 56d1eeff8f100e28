// The kernels behind a linear layer whose weight is (code - zero point) * scale.
//
// Depths that share a scale are a group. A group's products are summed unscaled, in float32 or exactly in int32, and
// then folded into the output's sum with one FMA, in rising order of groups.
#pragma once

#include "contract/linear.h"

namespace cpu_ops {

enum class Code : std::uint8_t { kInt8, kInt4, kFloat8 };
inline constexpr int kCodes = 3;

// What x becomes before the product. The values are those of the `activations` argument of the ops.
enum class Inputs : std::uint8_t { kFloat, kInt8, kInt8Asymmetric };

// Groups, slices and the padded depth are all multiples of this.
inline constexpr Index kChunk = 32;

// A panel is a record for each group, and then its codes, from the next cache line on:
//
//   record   scales[kPanel], then int8 zero points[kPanel], then int32 sums of (code - zero point)[kPanel]
//   int8     [depth / 4][kPanel][4], as four-way dot instructions take them
//   int4     [depth / 8][kPanel][4], with four depths in the low nibbles and the next four in the high ones
//   float8   [depth][kPanel]
struct QuantizedLayout {
  Code code = Code::kInt8;
  Inputs inputs = Inputs::kFloat;
  Dtype scale_dtype = Dtype::kFloat32;
  std::int32_t offset = 0;  // Added to every stored code.
  Index depth = 0;          // Padded.
  Index group = 0;
  Index zero_points_at = 0;  // In a record; 0 if there are none.
  Index sums_at = 0;         // Likewise. Only asymmetric inputs need them.
  Index record_bytes = 0;
  Index codes_at = 0;  // In a panel.
  Index panel_bytes = 0;
};

// Depths [begin, end) of some panels.
struct QuantizedProduct {
  const QuantizedLayout* layout = nullptr;
  Rows<const std::byte> left;                      // From `begin` on.
  Rows<const std::int32_t> left_totals;            // A running sum of each int8 row, at every chunk from `begin` on.
  const std::int32_t* left_zero_points = nullptr;  // Of each row, if inputs are asymmetric.
  const std::byte* right = nullptr;                // The first panel.
  Rows<float> sums;                                // Added to.
  float* partial = nullptr;  // The sums of a group that goes on in the next product. Has the stride of `sums`.
  Index rows = 0;
  Index panels = 0;
  Index begin = 0;
  Index end = 0;
  Prefetch next;
};

// left = clamp(round(in * scaling / scale) + zero point), padded with zeros to a whole chunk.
struct Quantization {
  Rows<const std::byte> in;
  Scaling scaling;  // May be null.
  const float* scales = nullptr;
  const std::int32_t* zero_points = nullptr;
  Rows<std::byte> left;
  Rows<std::int32_t> totals;
  Index rows = 0;
  Index depth = 0;
};

// It includes zero. Both ends are NaN if an element is not finite.
struct Range {
  float low = 0;
  float high = 0;
};

struct QuantizedKernels {
  Index left_bytes;
  std::int32_t offset;
  Index (*tile_panels)(Index rows);
  void (*multiply)(const QuantizedProduct&);

  // For int8 inputs only. `by_depth` may be null.
  Range (*find_range)(const std::byte* row, const std::byte* by_depth, Index depth);
  void (*quantize)(const Quantization&);
};

}  // namespace cpu_ops
