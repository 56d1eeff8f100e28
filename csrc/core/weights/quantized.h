// The quantised format: int8, int4 or float8 codes with a scale for each group. See contract/formats/quantized.h.
#pragma once

#include <optional>

#include "contract/formats/quantized.h"
#include "core/weights/weight.h"

namespace cpu_ops::quantized {

// The shape of a weight, and how it and the activations are quantised. It is stored in the header.
struct Scheme {
  Index n = 0;
  Index k = 0;
  Index group_size = 0;
  float input_scale = 0;  // A static scale for int8 activations, or 0 if each row gets a scale of its own.
  std::int8_t input_zero_point = 0;
  Code code = Code::kInt8;
  Inputs inputs = Inputs::kFloat;
  Dtype scale_dtype = Dtype::kFloat32;
  bool has_zero_points = false;
  char padding[7] = {};  // Explicit, so that a header holds no uninitialised bytes.

  [[nodiscard]] Index groups() const { return ceil_div(k, group_size); }
};

static_assert(sizeof(Scheme) == offsetof(Scheme, padding) + sizeof Scheme::padding);

// A weight as row-major arrays: codes [N, K], one byte each, and scales and zero points [N, groups].
template <class Byte>
struct Arrays {
  Byte* codes = nullptr;
  Byte* scales = nullptr;
  Byte* zero_points = nullptr;
};

// The bytes that pack() writes. It refuses a scheme that the kernels cannot run.
Index size_bytes(const Context& context, const Scheme& scheme);

// `out` must be zeroed. It refuses codes that are out of range for the scheme.
void pack(const Context& context, const Scheme& scheme, Arrays<const std::byte> arrays, std::byte* out);

// Returns nothing if the bytes are in another format, and throws an error that names `op` if they are damaged.
std::optional<Scheme> read_scheme(const Context& context, const char* op, std::span<const std::byte> bytes);

// The inverse of pack(). `scheme` is what read_scheme() gave for `packed`.
void unpack(const Context& context, const Scheme& scheme, const std::byte* packed, Arrays<std::byte> arrays);

}  // namespace cpu_ops::quantized
