// The grouped format: GGUF's quantised types, MXFP4 and NVFP4. See contract/formats/grouped.h.
#pragma once

#include <optional>

#include "core/weights/grouped_types.h"
#include "core/weights/weight.h"

namespace cpu_ops::grouped {

// What a weight's header holds. K need not be whole GGUF blocks: what the last one has beyond K is not used.
struct Scheme {
  Index n = 0;
  Index k = 0;
  Index type_index = 0;   // In kGgufTypes.
  Index int8_inputs = 0;  // 0 or 1.

  [[nodiscard]] const GgufType& type() const { return kGgufTypes[type_index]; }

  // Of a row of GGUF blocks.
  [[nodiscard]] Index row_bytes() const { return ceil_div(k, type().block_k()) * type().block_bytes(); }
};

// The index of a type in kGgufTypes. It refuses any other name.
Index find_type(const char* op, std::string_view name);

// The bytes that pack() and quantize() write. It refuses a scheme that is out of range.
Index size_bytes(const char* op, const Scheme& scheme);

// `blocks` is [N, row_bytes], and `out` must be zeroed. `row_scales` is [N], for a type that has those, or null for
// ones. It refuses scales that are not finite.
void pack(const Context& context, const Scheme& scheme, const std::byte* blocks, const float* row_scales,
          std::byte* out);

// Quantises a float weight to Q4_K, Q5_K, Q6_K or Q8_0. `out` must be zeroed.
void quantize(const Context& context, const Scheme& scheme, Dtype dtype, Rows<const std::byte> weight, std::byte* out);

// Returns nothing if the bytes are in another format, and throws an error that names `op` if they are damaged.
std::optional<Scheme> read_scheme(const Context& context, const char* op, std::span<const std::byte> bytes);

// The inverse of pack(). `scheme` is what read_scheme() gave for `packed`.
void unpack(const Context& context, const Scheme& scheme, const std::byte* packed, std::byte* blocks,
            float* row_scales);

}  // namespace cpu_ops::grouped
