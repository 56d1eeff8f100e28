// Lets the grouped format's GEMM multiply a weight of this format, for activations that have a scale for each chunk.
// Such a weight's codes are unsigned and in quads, which is how that GEMM reads its 4-bit and 8-bit codes.
#pragma once

#include "contract/formats/grouped.h"
#include "kernels/formats/quantized/groups.h"

namespace cpu_ops::quantized {
namespace {

static_assert(kChunk == grouped::kChunk);

// A grouped::ReadBlock. Every chunk of a group gets the group's scale, and the offset -zero point * scale.
template <class V>
const std::byte* read_block(const void* any_layout, const std::byte* panel, Index k, grouped::Factors& factors) {
  const Layout& layout = *static_cast<const Layout*>(any_layout);
  GroupPart part = {.record = panel + k / layout.group_size * layout.record_bytes};
  Index in_group = k % layout.group_size;
  for (Index chunk = 0; chunk < min(grouped::kBlock, layout.k - k) / kChunk; ++chunk, in_group += kChunk) {
    if (in_group == layout.group_size) {
      part.record += layout.record_bytes;
      in_group = 0;
    }
    for (int column = 0; column < kPanel; column += V::kLanes) {
      const GroupRecord<V> record(layout, part, 0, column);
      const auto scales = record.scales();
      V::store(factors.scales[chunk] + column, scales);
      if (layout.zero_points_at == 0) continue;
      const auto negated = __builtin_convertvector(layout.code_offset - record.zero_codes(), typename V::Floats);
      V::store(factors.offsets[chunk] + column, negated * scales);
    }
  }
  return panel + layout.codes_at + k * (layout.code == Code::kInt4 ? kPanel / 2 : kPanel);
}

}  // namespace
}  // namespace cpu_ops::quantized
