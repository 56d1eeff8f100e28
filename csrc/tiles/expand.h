// From compressed bfloat16 back to panels. contract/compressed.h has the format.
#pragma once

#include "contract/compressed.h"
#include "tiles/prefetch.h"
#include "tiles/vector.h"

namespace cpu_ops {
namespace {

// Panels advance side by side, since memory serves several streams faster than one.
template <class V>
void expand(const Expansion& e) {
  using Bits = typename V::Bits;
  constexpr int kWidth = sizeof(Bits);
  const Bits table = V::load_lines(e.table, 0);
  const Rows<const std::byte> from = e.from;
  const Rows<std::byte> to = e.to;
  const Index panels = e.panels;
  Prefetcher ahead(e.next, e.units * panels, to.data);
  for (Index unit = 0, units = e.units; unit < units; ++unit) {
    const std::byte* in = from.data + unit * kUnitBytes;
    std::byte* out = to.data + unit * kUnitElements * 2;
    for (Index p = 0; p < panels; ++p, in += from.stride, out += to.stride) {
      ahead.step();
      CPU_OPS_UNROLL
      for (int i = 0; i < kUnitElements / 2; i += kWidth) {
        const auto indices = read<Bits>(in + kUnitElements + i);
        CPU_OPS_UNROLL
        for (int half = 0; half < 2; ++half) {
          const int at = 2 * i + half * kWidth;
          const auto low = read<Bits>(in + at);
          const Bits high = V::look_up(table, indices >> 4 * half & 0x0f0f0f0f);
          write(out + 2 * at, zip<1, false>(low, high));
          write(out + 2 * at + kWidth, zip<1, true>(low, high));
        }
      }
    }
  }
}

}  // namespace
}  // namespace cpu_ops
