// The quantised format: each weight is (code - zero point) * scale, with codes in int8, int4 or float8.
//
// A group is a range of K, in one column, that shares a scale and a zero point. The products of a group are summed
// without the scale: in float32, or exactly in int32 if the activations are int8. One FMA then scales that partial sum
// and adds it to C. Groups are added in rising order of K.
#pragma once

#include "contract/formats/grouped.h"
#include "contract/gemm.h"

namespace cpu_ops::quantized {

enum class Code : std::uint8_t { kInt8, kInt4, kFloat8 };
inline constexpr int kCodes = 3;
inline constexpr int kIntegerCodes = 2;

// The type in which activations are multiplied. The values are those of the ops' `activations` argument. With
// kInt8Grouped, which has a scale for each chunk of a row, the weight runs on the grouped format's GEMM.
enum class Inputs : std::uint8_t { kFloat, kInt8, kInt8Asymmetric, kInt8Grouped };

// Kernels advance along K in chunks of this size. K is padded to a multiple of it, and is cut only at multiples of it.
inline constexpr Index kChunk = 32;
static_assert(kAPadding % kChunk == 0);

// The order of a panel's codes. The panel is cut along K into units, and a unit into strips of columns:
//
//   [K / unit_k][kPanel / strip_columns][unit_k / depth][strip_columns][depth]
//
// With int4, the first half of a strip's codes are the low nibbles of its bytes, and the second half the high nibbles.
struct CodeOrder {
  int unit_k = 1;
  int strip_columns = kPanel;
  int depth = 1;  // How many values of K of one column lie together.
};

// Integer codes are usually in quads, which is how four-way dot product instructions take them. Float8 codes are plain.
inline constexpr CodeOrder kQuadOrder = {.unit_k = 8, .strip_columns = kPanel, .depth = 4};
inline constexpr CodeOrder kPlainOrder = {};

// A panel starts with one record for each group. Its codes follow, from the next cache line on.
//
//   record   | scales[kPanel] | int8 zero points[kPanel] | int32 sums of (code - zero point)[kPanel] |
struct Layout {
  Code code = Code::kInt8;
  Inputs inputs = Inputs::kFloat;
  Dtype scale_dtype = Dtype::kFloat32;
  CodeOrder code_order;
  std::int32_t code_offset = 0;  // Added to each code when it is stored, for instructions that take unsigned codes.
  Index k = 0;                   // Padded to a multiple of kChunk.
  Index group_size = 0;          // Padded to a multiple of kChunk.
  Index zero_points_at = 0;      // The offset in a record, or 0 if the weight has no zero points.
  Index sums_at = 0;             // The offset in a record, or 0. Only asymmetric activations need these sums.
  Index record_bytes = 0;
  Index codes_at = 0;  // The offset in a panel.
  Index panel_bytes = 0;
};

// c[m, panels * kPanel] = a[m, k_begin:k_end] * dequantised b[k_begin:k_end, panels * kPanel], or += with `accumulate`.
struct QuantizedGemm {
  const Layout* layout = nullptr;
  Rows<const std::byte> a;  // Points at k_begin.
  Index a_k = 0;            // As in Gemm.

  // For int8 activations: the running sum of each row of A at every chunk, from k_begin on. The difference of two is
  // what a weight's zero point has to be multiplied by.
  Rows<const std::int32_t> a_prefix_sums;
  const std::int32_t* a_zero_points = nullptr;  // [m], for asymmetric activations.

  const std::byte* b = nullptr;  // The start of the first panel, not k_begin.
  Rows<float> c;

  // Scratch memory with the shape and stride of `c`. If k_end cuts a group in two, this carries the group's unscaled
  // sums over to the next call.
  float* partial = nullptr;

  Index m = 0;
  Index panels = 0;
  Index k_begin = 0;
  Index k_end = 0;
  bool accumulate = false;
  Prefetch next;
};

// Packs A for the int8 kernels: a = clamp(round(x * scaling / scale) + zero point), with x padded to a whole chunk.
struct QuantizeA {
  Rows<const std::byte> x;
  Scaling scaling;                            // Both of its pointers are null, or neither.
  const float* scales = nullptr;              // [m]
  const std::int32_t* zero_points = nullptr;  // [m]
  Rows<std::byte> a;
  Rows<std::int32_t> prefix_sums;  // An output: see QuantizedGemm::a_prefix_sums.
  Index m = 0;
  Index k = 0;
};

// The smallest interval that holds some values, and zero. Both ends are NaN if one of the values is not finite.
struct Range {
  float low = 0;
  float high = 0;
};

// The kernels for one dtype of activations, one kind of Inputs and one Code.
struct CodeKernels {
  Index a_bytes;                // The size of one element of packed A. Some ISAs hold int8 activations as int16.
  Index (*nr_panels)(Index m);  // The width of the microkernel for `m` rows.
  CodeOrder code_order;         // These two are the members of Layout that `multiply` expects.
  std::int32_t code_offset;
  void (*multiply)(const QuantizedGemm&);

  // These two are for int8 activations only. The range is that of row[k] * by_k[k], where `by_k` may be null.
  Range (*find_range)(const std::byte* row, const std::byte* by_k, Index k);
  void (*quantize_a)(const QuantizeA&);
};

struct Kernels {
  CodeKernels float_inputs[kDtypes][kCodes];
  CodeKernels int8_inputs[kDtypes][kIntegerCodes];
  grouped::ReadBlock read_block;
};

}  // namespace cpu_ops::quantized
