// The packed format: a float weight as panels, behind a header. See contract/formats/packed.h.
#pragma once

#include "core/weights/weight.h"

namespace cpu_ops::packed {

// The bytes that pack() writes. It refuses a shape that the format cannot hold.
Index size_bytes(const Context& context, const WeightShape& shape);

// Packs weight[N, K] into `out`.
void pack(const Context& context, const WeightShape& shape, const Matrix& weight, std::byte* out);

// The rest is for formats that store the same panels in another way.

// The elements from one panel to the next.
Index panel_stride(const Context& context, const WeightShape& shape);

// Packs weight[N, K] into panels alone, with no header.
void pack_panels(const Context& context, const WeightShape& shape, const Matrix& weight, std::byte* panels);

// The most of K that a slice of such panels should have.
Index slice_k(const Context& context, Dtype dtype, Index slice_panels);

// Implements Weight::unpack_rows. get_panel(panel, scratch) returns a panel, which it may build in `scratch_bytes`.
void unpack_rows(const Context& context, const WeightShape& shape, std::span<const Index> rows, std::byte* out,
                 Index scratch_bytes, FunctionRef<const std::byte*(Index, std::byte*)> get_panel);

}  // namespace cpu_ops::packed
