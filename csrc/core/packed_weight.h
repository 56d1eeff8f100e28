// A weight [N, K] as panels, behind a header that says how to read them.
#pragma once

#include <span>

#include "core/context.h"

namespace cpu_ops {

struct WeightShape {
  Dtype dtype = Dtype::kFloat32;
  Index columns = 0;  // N
  Index depth = 0;    // K

  bool operator==(const WeightShape&) const = default;
};

struct PackedWeight {
  WeightShape shape;
  Rows<const std::byte> panels;
};

Index packed_bytes(const Context& context, const WeightShape& shape);

// Fills packed_bytes() at `out`. Each thread is the first to touch the panels that it will read when
// decoding.
void pack_weight(const Context& context, const WeightShape& shape, const Matrix& weight, std::byte* out);

// Refuses, in the name of `op`, bytes that pack_weight() did not make for the context's ISA.
PackedWeight open_packed(const Context& context, const char* op, std::span<const std::byte> bytes);

// Refuses a row that the weight does not have.
void check_rows(const WeightShape& shape, std::span<const Index> rows);

// out[i] = weight[rows[i]]
void unpack_rows(const Context& context, const PackedWeight& weight, std::span<const Index> rows, std::byte* out);

}  // namespace cpu_ops
