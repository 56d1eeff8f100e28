// Paced prefetching.
//
// A core has room for only a couple of dozen misses, so a burst of prefetches stalls it just as loads would.
// Memory time hides behind arithmetic only if the requests are spread over all of that arithmetic.
#pragma once

#include "contract/linear.h"
#include "tiles/base.h"

namespace cpu_ops {
namespace {

// Walks a rectangle, row by row, in a given number of equal steps. Addresses are integers here, since they
// may lie outside every object.
class Prefetcher {
 public:
  // With nothing to fetch it stays at `idle`, a line that is in the cache: an unmapped one costs a page walk.
  CPU_OPS_INLINE Prefetcher(const Prefetch& area, Index steps, const void* idle)
      : at_(bit_cast<std::uintptr_t>(area.data ? static_cast<const void*>(area.data) : idle)),
        row_end_(at_ + max(area.row_bytes, 1)),
        step_(area.data ? min(kCacheLine, ceil_div(area.row_bytes * area.rows, max(steps, 1))) : 0),
        stride_(area.stride_bytes),
        gap_(area.stride_bytes - area.row_bytes) {}

  CPU_OPS_INLINE void step() {
    __builtin_prefetch(bit_cast<const void*>(at_), 0, 2);
    at_ += step_;
    if (at_ >= row_end_) [[unlikely]] {
      at_ = row_end_ + gap_;
      row_end_ += stride_;
    }
  }

 private:
  std::uintptr_t at_;
  std::uintptr_t row_end_;
  Index step_;
  Index stride_;
  Index gap_;
};

}  // namespace
}  // namespace cpu_ops
