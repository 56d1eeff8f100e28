#include "core/weights/placement.h"

namespace cpu_ops {

std::vector<Interval> ranges_by_node(const Weight& weight, std::span<const std::byte> bytes, Index parts, Index nodes) {
  const Index count = parts * nodes;
  std::vector<Interval> ranges(count);
  for (Index i = 1; i < count; ++i) {
    const Index panel = weight.shape().panels() * i / count;
    const Prefetch memory = weight.memory_of({{panel, panel + 1}, {0, weight.shape().k}});
    ranges[i - 1].end = ranges[i].begin = memory.data - bytes.data();
  }
  ranges.back().end = std::ssize(bytes);
  return ranges;
}

}  // namespace cpu_ops
