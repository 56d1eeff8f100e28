// A quantised weight [N, K] as panels. contract/quantized.h has their layout.
#pragma once

#include <optional>
#include <span>

#include "core/context.h"

namespace cpu_ops {

// All that a quantised weight is, but for its numbers.
struct Scheme {
  Index columns = 0;
  Index depth = 0;
  Index group = 0;        // The depths that share a scale.
  float input_scale = 0;  // 0 if each row of x gets its own.
  std::int8_t input_zero_point = 0;
  Code code = Code::kInt8;
  Inputs inputs = Inputs::kFloat;
  Dtype scale_dtype = Dtype::kFloat32;
  bool has_zero_points = false;
  char padding[7] = {};  // A packed weight holds these bytes too.

  [[nodiscard]] Index groups() const { return ceil_div(depth, group); }
};

static_assert(sizeof(Scheme) == offsetof(Scheme, padding) + sizeof Scheme::padding);

// Dense arrays: codes [N, K], a byte each, and scales and zero points [N, groups].
template <class Byte>
struct QuantizedArrays {
  Byte* codes = nullptr;
  Byte* scales = nullptr;
  Byte* zero_points = nullptr;
};

struct QuantizedWeight {
  Scheme scheme;
  QuantizedLayout layout;
  const std::byte* panels = nullptr;
};

const QuantizedKernels& kernels_for(const Context& context, const Scheme& scheme, Dtype dtype);

// Refuses a scheme that the kernels cannot run.
Index quantized_bytes(const Context& context, const Scheme& scheme);

// Fills quantized_bytes() of zeros at `out`. Refuses codes that the scheme cannot hold.
void pack_quantized(const Context& context, const Scheme& scheme, QuantizedArrays<const std::byte> arrays,
                    std::byte* out);

// Nothing if the bytes are not those of pack_quantized(). Refuses those of another ISA, in the name of `op`.
std::optional<QuantizedWeight> open_quantized(const Context& context, const char* op, std::span<const std::byte> bytes);

void unpack_quantized(const Context& context, const QuantizedWeight& weight, QuantizedArrays<std::byte> arrays);

}  // namespace cpu_ops
