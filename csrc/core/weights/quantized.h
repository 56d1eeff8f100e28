// The quantised format: every weight that is codes and scales. See contract/formats/quantized.h.
#pragma once

#include <optional>

#include "core/weights/quantized_types.h"
#include "core/weights/weight.h"

namespace cpu_ops::quantized {

// How activations are multiplied. The values are those of the ops' `activations` argument.
enum class Inputs : std::uint8_t {
  kFloat,
  kInt8,            // With a scale for each row.
  kInt8Asymmetric,  // With a zero point too.
  kGrouped,         // As integers, with a scale for each chunk, or for each block if the type has only one scale there.
};

// The shape of a weight, and how it and the activations are quantised. It is stored in the header.
struct Scheme {
  Index n = 0;
  Index k = 0;           // It need not be whole blocks: what the last one has beyond K is not used.
  Index type_index = 0;  // In kTypes.

  // The rest, but for `inputs`, is for the types that have no blocks.
  Index group_size = 1;
  Inputs inputs = Inputs::kFloat;
  Dtype scale_dtype = Dtype::kFloat32;
  std::uint8_t has_zero_points = 0;
  std::int8_t input_zero_point = 0;
  float input_scale = 0;  // A static scale for int8 activations, or 0 if each row gets a scale of its own.

  [[nodiscard]] const Type& type() const { return kTypes[type_index]; }
  [[nodiscard]] Index groups() const { return ceil_div(k, group_size); }

  // Of a row of blocks.
  [[nodiscard]] Index row_bytes() const { return ceil_div(k, type().block_k()) * type().block_bytes(); }
};

static_assert(sizeof(Scheme) == 40, "a header must hold no padding, whose bytes would be uninitialised");

// The bytes that packing or quantising writes. It refuses a scheme that the kernels cannot run.
Index size_bytes(const Context& context, const char* op, const Scheme& scheme);

// Returns nothing if the bytes are in another format, and throws an error that names `op` if they are damaged.
std::optional<Scheme> read_scheme(const Context& context, const char* op, std::span<const std::byte> bytes);

// Everywhere below, `out` must be zeroed, and an unpacking function's `scheme` is what read_scheme() gave.

// A weight as row-major arrays: codes [N, K], one byte each, and scales and zero points [N, groups].
template <class Byte>
struct Arrays {
  Byte* codes = nullptr;
  Byte* scales = nullptr;
  Byte* zero_points = nullptr;
};

// It refuses codes that are out of range for the scheme.
void pack_arrays(const Context& context, const Scheme& scheme, Arrays<const std::byte> arrays, std::byte* out);
void unpack_arrays(const Context& context, const Scheme& scheme, const std::byte* packed, Arrays<std::byte> arrays);

// The index in kTypes of a type that has blocks. It refuses any other name.
Index find_type(const char* op, std::string_view name);

// `blocks` is [N, row_bytes]. `row_scales` is [N], for a type that has those, or null for ones. It refuses scales that
// are not finite.
void pack_blocks(const Context& context, const Scheme& scheme, const std::byte* blocks, const float* row_scales,
                 std::byte* out);
void unpack_blocks(const Context& context, const Scheme& scheme, const std::byte* packed, std::byte* blocks,
                   float* row_scales);

// Quantises a float weight. It refuses a type that we only read.
void quantize(const Context& context, const Scheme& scheme, Dtype dtype, Rows<const std::byte> weight, std::byte* out);

}  // namespace cpu_ops::quantized
