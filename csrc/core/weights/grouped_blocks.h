// Moves GGUF blocks into and out of the panels of the grouped format. Both hold the same bits, in another order.
#pragma once

#include "core/weights/grouped_types.h"

namespace cpu_ops::grouped {

Layout layout_of(const GgufType& type, Index k);

// Copies a row of GGUF blocks to one column of a panel.
void put_column(const GgufType& type, const Layout& layout, const std::byte* row, std::byte* panel, Index column);

// The inverse. Where the last GGUF block reaches past the padded K, its codes are zeros.
void get_column(const GgufType& type, const Layout& layout, const std::byte* panel, Index column, std::byte* row);

// Whether a GGUF block has no scale that is infinite or NaN, or that makes one of its weights infinite.
bool has_finite_scales(const GgufType& type, const std::byte* block);

}  // namespace cpu_ops::grouped
